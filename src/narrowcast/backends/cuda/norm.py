"""The kernels that need a whole row: RMSNorm, with or without RoPE, forward and backward.

A row is one token's width, or one head of it. Q and K are slices of a projection, so their tokens have a stride.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowcast.backends.cuda.launch import launch, tiles
from narrowcast.opaque import opaque

_TILE_ELEMENTS = 2048
_PARTIALS = 512
"""How many programs share a backward pass. Each sums its own rows' gradient of the gain, in a fixed order."""


@triton.jit
def _turned(
    own: tl.tensor, partner: tl.tensor, cos: tl.tensor, sin: tl.tensor, positions: tl.tensor, dims: tl.tensor,
    inside: tl.tensor, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    angles = positions * (DIM // 2) + dims % (DIM // 2)
    turning = tl.where(dims < DIM // 2, -partner, partner) * tl.load(sin + angles, inside, other=0.0)
    return own * tl.load(cos + angles, inside, other=0.0) + turning


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / DIM + eps)


@triton.jit
def normed_rows(
    starts: tl.tensor, gain: tl.tensor, cos: tl.tensor, sin: tl.tensor, eps: tl.tensor, positions: tl.tensor,
    dims: tl.tensor, inside: tl.tensor, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The rows at `starts`, normed, rotated if there are angles, and rounded to their own dtype."""
    values = tl.load(starts + dims, inside, other=0.0).to(tl.float32)
    inverse_rms = _inverse_rms(values, eps, DIM)
    values = values * inverse_rms * tl.load(gain + dims, dims < DIM, other=0.0)
    if cos is not None:
        partners = (dims + DIM // 2) % DIM
        partner = tl.load(starts + partners, inside, other=0.0).to(tl.float32) * inverse_rms * tl.load(gain + partners)
        values = _turned(values, partner, cos, sin, positions, dims, inside, DIM)
    return values.to(starts.dtype.element_ty)


@triton.jit
def norm_kernel(
    x: tl.tensor, gain: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor, eps: tl.tensor,
    count: tl.tensor, length: tl.tensor, stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SPAN)[None, :]
    tokens, inside = rows // HEADS, (rows < count) & (dims < DIM)
    starts = x + tokens.to(tl.int64) * stride + rows % HEADS * DIM
    values = normed_rows(starts, gain, cos, sin, eps, tokens % length, dims, inside, DIM)
    tl.store(out + rows.to(tl.int64) * DIM + dims, values, inside)


@triton.jit
def norm_grad_kernel(
    x: tl.tensor, gain: tl.tensor, grad: tl.tensor, residual: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    dx: tl.tensor, partials: tl.tensor, eps: tl.tensor, count: tl.tensor, length: tl.tensor,
    stride: tl.tensor, dx_stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    dims = tl.arange(0, SPAN)[None, :]
    gains, dgain = tl.load(gain + dims, dims < DIM, other=0.0), tl.zeros((ROWS, SPAN), tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        tokens, inside, places = rows // HEADS, (rows < count) & (dims < DIM), rows.to(tl.int64) * DIM
        grads = tl.load(grad + places + dims, inside, other=0.0).to(tl.float32)
        if cos is not None:  # turned back
            partner = tl.load(grad + places + (dims + DIM // 2) % DIM, inside, other=0.0).to(tl.float32)
            grads = _turned(grads, -partner, cos, sin, tokens % length, dims, inside, DIM)
        within = rows % HEADS * DIM + dims
        values = tl.load(x + tokens.to(tl.int64) * stride + within, inside, other=0.0).to(tl.float32)
        inverse_rms = _inverse_rms(values, eps, DIM)
        unit = values * inverse_rms
        dgain += grads * unit
        grads *= gains
        grads = (grads - unit * (tl.sum(grads * unit, axis=1)[:, None] / DIM)) * inverse_rms
        if residual is not None:
            grads += tl.load(residual + places + dims, inside, other=0.0).to(tl.float32)
        tl.store(dx + tokens.to(tl.int64) * dx_stride + within, grads.to(dx.dtype.element_ty), inside)
    tl.store(partials + tl.program_id(0) * DIM + dims, tl.sum(dgain, axis=0)[None, :], dims < DIM)


def by_token(x: Tensor) -> Tensor:
    """x [batch, sequence, heads, dim], with any stride between its tokens but none elsewhere."""
    laid_out = x.stride() == (x.shape[1] * x.stride(1), x.stride(1), x.shape[3], 1)
    return x if laid_out else x.new_empty(x.shape).copy_(x)


def _tile(heads: int, dim: int) -> dict[str, int]:
    span = triton.next_power_of_2(int(dim))
    warps = min(max(span // 512, 8), 16)
    return {"HEADS": heads, "DIM": dim, "ROWS": max(_TILE_ELEMENTS // span, 1), "SPAN": span, "num_warps": warps}


def normed(x: Tensor, gain: Tensor, eps: float, rotary: Tensor | None) -> Tensor:
    """x: [batch, sequence, heads, dim]."""
    x, out, (batch, length, heads, dim) = by_token(x), x.new_empty(x.shape), x.shape
    count, tile, (cos, sin) = batch * length * heads, _tile(heads, dim), (None, None) if rotary is None else rotary
    launch(norm_kernel, (tiles(count, tile["ROWS"]),), x, gain, cos, sin, out, eps, count, length, x.stride(1), **tile)
    return out


@opaque("norm_backward")
def norm_backward(x: Tensor, gain: Tensor, eps: float, grad: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    dx = x.new_empty(x.shape)
    return dx, _backward(x.contiguous()[None, :, None], gain, eps, None, grad, residual.contiguous(), dx[None])


@opaque("heads_backward")
def heads_backward(
    q: Tensor, k: Tensor, q_gain: Tensor, k_gain: Tensor, eps: float, rotary: Tensor,
    q_grad: Tensor, k_grad: Tensor, v_grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Each gradient is written straight to its place in that of the projection."""
    counts = [grad.shape[2] for grad in (q_grad, k_grad, v_grad)]
    joined = q.new_empty(*q.shape[:2], sum(counts), q.shape[3])
    dq, dk, dv = joined.split(counts, dim=2)
    dv.copy_(v_grad)
    dq_gain = _backward(by_token(q), q_gain, eps, rotary, q_grad, None, dq)
    return joined, dq_gain, _backward(by_token(k), k_gain, eps, rotary, k_grad, None, dk)


def _backward(
    x: Tensor, gain: Tensor, eps: float, rotary: Tensor | None, grad: Tensor, residual: Tensor | None, dx: Tensor
) -> Tensor:
    """Fill `dx`, and return the gain's gradient."""
    batch, length, heads, dim = x.shape
    count, tile = batch * length * heads, _tile(heads, dim)
    programs = torch.sym_min(tiles(count, tile["ROWS"]), _PARTIALS)
    partials = x.new_empty((programs, dim), dtype=torch.float32)
    cos, sin = (None, None) if rotary is None else rotary
    launch(
        norm_grad_kernel, (programs,), x, gain, grad.contiguous(), residual, cos, sin, dx, partials, eps, count, length,
        x.stride(1), dx.stride(1), **tile,
    )  # fmt: skip
    return partials.sum(0)
