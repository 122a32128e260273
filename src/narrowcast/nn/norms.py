"""RMSNorm, and QK-norm with RoPE. Their forward passes are left to whoever reads them, or do the reader's cast."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.backends.formulas import Formula, Normed, Rotated
from narrowcast.nn.binding import FusedCast
from narrowcast.nn.deferred import Deferred, stand_in_for
from narrowcast.nn.linear import Branch, Handover
from narrowcast.nn.stash import Stash
from narrowcast.opaque import function_output


def rms_norm(
    stream: Tensor,
    gain: Tensor,
    eps: float,
    stash: Stash,
    branch: Branch | None = None,
    reader: FusedCast | None = None,
) -> tuple[Tensor, Deferred]:
    """The residual stream with `branch` added, and its norm: already cast, if its only reader has lent its cast.

    A later branch that is added to this stream has its gradient summed in the norm's own kernel.
    """
    added, handover = branch or (None, None)
    formula: Formula
    if reader is None:
        total = stream if added is None else stream + added
        formula = Normed(_rows(total), gain.detach(), eps)
    else:
        normed, rows = Normed(_rows(stream), gain.detach(), eps), None if added is None else _rows(added)
        values, formula = reader.backend.norm_cast(normed, rows, reader.cast, reader.delayed)
        total = stream if added is None else _Added.apply(stream, added, values.view(stream.shape))
    residual, stand_in = _Norm.apply(total, gain, eps, stash, torch.is_grad_enabled(), *_spread(handover))
    return residual, Deferred(stand_in, formula, stash.backend)


def split_heads(
    qkv: Tensor,
    heads: int,
    q_gain: Tensor,
    k_gain: Tensor,
    eps: float,
    rotary: Tensor,
    stash: Stash,
    handover: Handover | None = None,
) -> tuple[Deferred, Deferred, Tensor]:
    """qkv [batch, sequence, all heads, head_dim] → the `heads` of Q and those of K, normed and rotated, and V."""
    counts, recording = [heads, *[(qkv.shape[2] - heads) // 2] * 2], torch.is_grad_enabled()
    q, k, v = _Heads.apply(qkv, q_gain, k_gain, rotary, counts, eps, stash, recording, *_spread(handover))
    raw_q, raw_k, _ = qkv.detach().split(counts, dim=2)
    return (
        Deferred(q, Rotated(raw_q, q_gain.detach(), eps, rotary), stash.backend),
        Deferred(k, Rotated(raw_k, k_gain.detach(), eps, rotary), stash.backend),
        v,
    )


def _rows(x: Tensor) -> Tensor:
    return x.detach().flatten(0, -2)


def _spread(handover: Handover | None) -> tuple[Any, ...]:
    """As the last four arguments of a function, since autograd does not look inside a tuple."""
    return (None, None, None, None) if handover is None else (handover.fused, *handover.stand_ins)


class _Added(torch.autograd.Function):
    """Gives a sum that a kernel has already written its place in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, total: Tensor) -> Tensor:
        return function_output(total)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return function_output(grad), function_output(grad), None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gain: Tensor,
        eps: float,
        stash: Stash,
        recording: bool,
        fused: FusedCast | None,
        by_rows: Tensor | None,
        by_columns: Tensor | None,
        scale: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*stash.keep(x.flatten(0, -2), recording), gain)
        ctx.eps, ctx.stash, ctx.fused = eps, stash, fused
        return function_output(x), stand_in_for(x)

    @staticmethod
    def backward(ctx: Any, residual: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        (data, scale, gain), rows, fused = ctx.saved_tensors, grad.flatten(0, -2), ctx.fused
        normed = Normed(ctx.stash.restore(data, scale, tuple(rows.shape), grad.dtype), gain, ctx.eps)
        inputs = normed, rows, residual.flatten(0, -2)
        if fused is None:
            dx, dgain = ctx.stash.backend.norm_backward(*inputs)
            return dx.view(grad.shape), dgain, *[None] * 7
        dx, dgain, precast = fused.backend.norm_backward_cast(*inputs, fused.cast, fused.delayed)
        return dx.view(grad.shape), dgain, *[None] * 4, *precast.tensors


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
        fused: FusedCast | None,
        by_rows: Tensor | None,
        by_columns: Tensor | None,
        scale: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = qkv.split(counts, dim=2)
        both = qkv[:, :, : counts[0] + counts[1]].flatten(2).flatten(0, 1)
        ctx.save_for_backward(*stash.keep(both, recording), q_gain, k_gain, rotary)
        ctx.eps, ctx.stash, ctx.shape, ctx.fused = eps, stash, tuple(both.shape), fused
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
        inputs, fused = (q, k, q_grad, k_grad, v_grad), ctx.fused
        if fused is None:
            return *ctx.stash.backend.heads_backward(*inputs), *[None] * 9
        precast, dq_gain, dk_gain = fused.backend.heads_backward_cast(*inputs, fused.cast, fused.delayed)
        unwritten = q_grad.new_empty_strided((batch, sequence, heads + 2 * k_grad.shape[2], head_dim), (0, 0, 0, 0))
        return unwritten, dq_gain, dk_gain, *[None] * 6, *precast.tensors
