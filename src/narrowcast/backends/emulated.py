"""The definition of the numbers, in plain PyTorch, on any device.

Elements are really stored in 8 bits. They are exact in BF16, so they are multiplied in BF16 where the device is fast
at it and in FP32 where it is not, and the scales are applied to the product.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor

from narrowcast.backends.fused_attention import fused_attention
from narrowcast.backends.opaque import function_output, opaque
from narrowcast.formats import E2M1
from narrowcast.quant.quantized import Quantized, encode
from narrowcast.quant.rounding import DTYPES, round_to_grid
from narrowcast.quant.scaling import Delayed, scale_for
from narrowcast.recipes import Cast

# Opaque, because the compiler cannot emit FP8 for an older GPU and drops roundings that it thinks redundant.
_encode = opaque("encode", mutates=("pending",))(encode)


@opaque("widen")
def _widen(elements: Tensor, dtype: torch.dtype) -> Tensor:
    """The elements in `dtype`. A CPU converts FP8 one value at a time, but FP16 by the vector."""
    if not elements.is_cpu or elements.element_size() > 1:
        return elements.to(dtype)
    bits = elements.view(torch.int8).to(torch.int16)
    if elements.dtype == torch.float8_e5m2:
        return bits.bitwise_left_shift_(8).view(torch.float16).to(dtype)
    # E4M3 has one exponent bit fewer than FP16: clear the copy of the sign that lands there, then mend the bias.
    # Its NaN comes out finite, which is safe because `encode` has made the scale NaN too.
    return bits.bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16).to(dtype).mul_(256)


def empty_grouped(a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """The output of a grouped matmul, in either of its two forms."""
    stack = () if b.ndim == 3 else (len(ends),)
    return a.new_empty((*stack, a.shape[0], b.shape[-2]), dtype=dtype)


@opaque("expert_loop", shapes=lambda a, b, scale, ends, dtype: empty_grouped(a, b, ends, dtype))
def _expert_loop(a: Tensor, b: Tensor, scale: Tensor | None, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """A grouped matmul for the CPU, where reading `ends` costs nothing."""
    out = empty_grouped(a, b, ends, torch.float32).zero_()
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if b.ndim == 3:
            part = out[start:end].copy_(a[start:end] @ b[expert].T)
        else:
            part = out[expert].copy_(a[:, start:end] @ b[:, start:end].T)
        if scale is not None:
            part.mul_(scale[expert] if scale.ndim == 3 else scale)
    return out.to(dtype)


def _no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """The recipe decides what is multiplied, whatever autocast region the caller is in."""
    enabled = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if enabled else nullcontext()


def _joint_scale(a: Quantized, b: Quantized) -> Tensor | None:
    if a.scale is None or b.scale is None:
        return b.scale if a.scale is None else a.scale
    return a.scale * b.scale


class _ThroughFp4(torch.autograd.Function):
    """Rounds each token and head to E2M1 under its own scale. The gradient passes straight through."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        wide = x.float()
        amax = wide.abs().amax(-1, keepdim=True)
        scale = torch.where(amax.isfinite(), scale_for(amax, E2M1.max), torch.nan)
        return function_output(round_to_grid(wide * scale.reciprocal(), E2M1).mul_(scale).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


@dataclass(frozen=True)
class Emulated:
    bf16: bool
    """Whether to multiply in BF16."""

    name: ClassVar[str] = "emulated"
    row_alignment: ClassVar[int] = 1

    @property
    def _dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32

    def quantize(
        self, x: Tensor, cast: Cast, delayed: Delayed | None, rows: bool, columns: bool
    ) -> tuple[Quantized | None, Quantized | None]:
        if not cast.element.narrow:
            data, scale = x.to(DTYPES[cast.element.name]), None
        else:
            frozen, pending = (None, None) if delayed is None else (delayed.frozen, delayed.pending)
            data, scale = _encode(x, cast.element.name, cast.scaling != "none", frozen, pending)
        return (
            Quantized(data, scale, cast, tuple(data.shape)) if rows else None,
            Quantized(data.mT, scale, cast, tuple(data.mT.shape)) if columns else None,
        )

    def share(self, rows: Quantized, columns: Quantized) -> tuple[Quantized, Quantized]:
        if rows.cast != columns.cast or rows.data.dtype in (torch.float32, self._dtype):
            return rows, columns
        widened = _widen(rows.data, self._dtype)
        return replace(rows, widened=widened), replace(columns, widened=widened.mT)

    def matmul(self, a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None, fast: bool) -> Tensor:
        left, right = self.multiplicands(a, b)
        scale = _joint_scale(a, b)
        with _no_autocast(left):
            if scale is None and bias is not None and left.dtype == dtype:
                return torch.addmm(bias.to(dtype), left, right.T)
            out = left @ right.T
        if scale is not None:
            out = out.float().mul_(scale)
        return (out if bias is None else out + bias).to(dtype)

    def grouped_matmul(self, a: Quantized, b: Quantized, ends: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
        left, right = self.multiplicands(a, b)
        with _no_autocast(left):
            return _expert_loop(left, right, _joint_scale(a, b), ends, dtype)

    def packed_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return fused_attention(_ThroughFp4.apply(q), _ThroughFp4.apply(k), v.bfloat16().to(v.dtype))

    def multiplicands(self, a: Quantized, b: Quantized) -> tuple[Tensor, Tensor]:
        """Both operands' elements, in the fastest dtype that holds them exactly."""
        left, right = (q.elements if q.widened is None else q.widened for q in (a, b))
        dtype = torch.float32 if torch.float32 in (left.dtype, right.dtype) else self._dtype
        return (
            left if left.dtype == dtype else _widen(left, dtype),
            right if right.dtype == dtype else _widen(right, dtype),
        )


class Stock(Emulated):
    """FP32 and BF16 on a processor that has them. Nothing is left to emulate, so the same code is native."""

    name = "native"
