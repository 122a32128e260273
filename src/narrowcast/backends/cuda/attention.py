"""Packed-FP4 attention, forward and backward. Between the two, Q and K are kept in 4 bits."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from narrowcast.backends.cuda import attention_kernels as kernels
from narrowcast.backends.cuda.fp4 import UNPACKED_STEP, pack, unpack
from narrowcast.backends.cuda.launch import launch, tiles
from narrowcast.backends.cuda.norm import by_token
from narrowcast.backends.formulas import Formula, Rotated
from narrowcast.opaque import function_output, opaque

_OWN = 128


@dataclass(frozen=True)
class _Sweep:
    tokens: int
    registers: int | None = None
    """A cap for each thread. At 128 two programs share a multiprocessor, and can overlap softmax and matmul."""


# By head_dim: chosen to fit Hopper's registers and shared memory. `doctor --target sm_90` checks them.
_SWEEPS = {
    kernels.forward_kernel: {64: _Sweep(64, registers=128), 256: _Sweep(64)},
    kernels.query_grad_kernel: {64: _Sweep(32, registers=128), 256: _Sweep(32)},
    kernels.key_value_grad_kernel: {64: _Sweep(64), 256: _Sweep(32)},
}
_BOTH_GRADIENTS_FIT = 64
"""Above this head_dim, K's and V's gradients would not fit in the registers together, and each takes a launch."""


def _run(
    kernel: Any,
    owned_heads: int,
    q: Tensor,
    q_scales: Tensor,
    k: Tensor,
    k_scales: Tensor,
    v: Tensor,
    *rest: Tensor | None,
) -> None:
    batch, heads, length, dim = q.shape
    sweep = _SWEEPS[kernel][dim]
    launch(
        kernel, (batch * owned_heads * tiles(length, _OWN),), q, q_scales, k, k_scales, v, *rest, length,
        HEADS=heads, SHARE=heads // k.shape[1], DIM=dim, V_STRIDE=v.stride(1),
        SCORE=math.log2(math.e) * UNPACKED_STEP**2 / dim**0.5,
        OWN=_OWN, SWEEP=sweep.tokens, num_warps=8, num_stages=3, maxnreg=sweep.registers,
    )  # fmt: skip


def _packed(x: Tensor, formula: Formula | None) -> tuple[Tensor, Tensor, Tensor]:
    if formula is None:
        return pack(x)
    assert isinstance(formula, Rotated)
    return pack(formula.x, formula.gain, formula.eps, formula.rotary)


@opaque("packed_attention")
def _forward(q: Tensor, q_scales: Tensor, k: Tensor, k_scales: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, length, dim = q.shape
    out, log_sums = v.new_empty(batch, length, heads, dim), torch.empty_like(q_scales)
    _run(kernels.forward_kernel, heads, q, q_scales, k, k_scales, by_token(v.bfloat16()), out, log_sums)
    return out, log_sums


@opaque("packed_attention_backward")
def _backward(
    grad: Tensor, v: Tensor, out: Tensor, log_sums: Tensor,
    q_packed: Tensor, q_scales: Tensor, k_packed: Tensor, k_scales: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (q_e4m3, q_values), (k_e4m3, k_values) = unpack(q_packed, q_scales), unpack(k_packed, k_scales)
    operands, grad = (q_e4m3, q_scales, k_e4m3, k_scales, by_token(v.bfloat16())), grad.bfloat16().contiguous()
    q_grad, k_grad, v_grad = out.new_empty(out.shape), v.new_empty(v.shape), v.new_empty(v.shape)
    offsets = torch.empty_like(log_sums)
    _run(kernels.query_grad_kernel, out.shape[2], *operands, k_values, out, grad, log_sums, offsets, q_grad)
    for wanted in [(k_grad, v_grad)] if v.shape[3] <= _BOTH_GRADIENTS_FIT else [(k_grad, None), (None, v_grad)]:
        _run(kernels.key_value_grad_kernel, v.shape[2], *operands, q_values, grad, log_sums, offsets, *wanted)
    return q_grad, k_grad, v_grad


class PackedAttention(torch.autograd.Function):
    """The gradients pass straight through the rounding of Q and K."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, q_formula: Formula | None, k: Tensor, k_formula: Formula | None, v: Tensor
    ) -> Tensor:
        (q_packed, q_scales, q_e4m3), (k_packed, k_scales, k_e4m3) = _packed(q, q_formula), _packed(k, k_formula)
        out, log_sums = _forward(q_e4m3, q_scales, k_e4m3, k_scales, v)
        ctx.save_for_backward(v, out, log_sums, q_packed, q_scales, k_packed, k_scales)
        return function_output(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q_grad, k_grad, v_grad = _backward(grad, *ctx.saved_tensors)
        return q_grad, None, k_grad, None, v_grad
