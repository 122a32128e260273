"""RMSNorm, and QK-norm with RoPE. Their forward passes are left to whoever reads them."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.backends.formulas import Normed, Rotated
from narrowcast.nn.deferred import Deferred, stand_in_for
from narrowcast.nn.stash import Stash
from narrowcast.opaque import function_output


def rms_norm(x: Tensor, gain: Tensor, eps: float, stash: Stash) -> tuple[Tensor, Deferred]:
    """x again, and its norm. A residual that is added to this x has its gradient summed in the norm's own kernel."""
    residual, stand_in = _Norm.apply(x, gain, eps, stash, torch.is_grad_enabled())
    return residual, Deferred(stand_in, Normed(x.detach().flatten(0, -2), gain.detach(), eps), stash.backend)


def split_heads(
    qkv: Tensor, heads: int, q_gain: Tensor, k_gain: Tensor, eps: float, rotary: Tensor, stash: Stash
) -> tuple[Deferred, Deferred, Tensor]:
    """qkv [batch, sequence, all heads, head_dim] → the `heads` of Q and those of K, normed and rotated, and V."""
    counts = [heads, *[(qkv.shape[2] - heads) // 2] * 2]
    q, k, v = _Heads.apply(qkv, q_gain, k_gain, rotary, counts, eps, stash, torch.is_grad_enabled())
    raw_q, raw_k, _ = qkv.detach().split(counts, dim=2)
    return (
        Deferred(q, Rotated(raw_q, q_gain.detach(), eps, rotary), stash.backend),
        Deferred(k, Rotated(raw_k, k_gain.detach(), eps, rotary), stash.backend),
        v,
    )


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, stash: Stash, recording: bool) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*stash.keep(x.flatten(0, -2), recording), gain)
        ctx.eps, ctx.stash = eps, stash
        return function_output(x), stand_in_for(x)

    @staticmethod
    def backward(ctx: Any, residual: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        (data, scale, gain), rows = ctx.saved_tensors, grad.flatten(0, -2)
        normed = Normed(ctx.stash.restore(data, scale, tuple(rows.shape), grad.dtype), gain, ctx.eps)
        dx, dgain = ctx.stash.backend.norm_backward(normed, rows, residual.flatten(0, -2))
        return dx.view(grad.shape), dgain, None, None, None


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_gain: Tensor,
        k_gain: Tensor,
        rotary: Tensor,
        counts: list[int],
        eps: float,
        stash: Stash,
        recording: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = qkv.split(counts, dim=2)
        both = qkv[:, :, : counts[0] + counts[1]].flatten(2).flatten(0, 1)
        ctx.save_for_backward(*stash.keep(both, recording), q_gain, k_gain, rotary)
        ctx.eps, ctx.stash, ctx.shape = eps, stash, tuple(both.shape)
        if stash.narrow:  # as a view, V would keep the wide Q and K alive
            v = function_output(v.contiguous())
        return stand_in_for(q), stand_in_for(k), v

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor) -> tuple[Tensor | None, ...]:
        data, scale, q_gain, k_gain, rotary = ctx.saved_tensors
        batch, sequence, heads, head_dim = q_grad.shape
        both = ctx.stash.restore(data, scale, ctx.shape, q_grad.dtype).reshape(batch, sequence, -1, head_dim)
        q, k = (
            Rotated(both[:, :, :heads], q_gain, ctx.eps, rotary),
            Rotated(both[:, :, heads:], k_gain, ctx.eps, rotary),
        )
        return *ctx.stash.backend.heads_backward(q, k, q_grad, k_grad, v_grad), None, None, None, None, None
