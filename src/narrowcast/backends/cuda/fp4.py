"""Q and K as E2M1, two to a byte, with one scale for each token and head.

Hopper has no FP4 matmul, so the attention kernels read E4M3 copies, which are exact. The copies are made once for a
pass and then dropped: unpacking inside the attention loop would redo that work for every tile of queries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowcast.backends.cuda.cast import INFINITY_BITS, magnitude_bits, scale_for
from narrowcast.backends.cuda.launch import launch, tiles
from narrowcast.backends.cuda.norm import by_token, normed_rows
from narrowcast.formats import E2M1
from narrowcast.opaque import opaque

UNPACKED_STEP = 2.0**6
"""Moving an E2M1's bits into an E4M3 gives its value divided by this."""

_TILE_ELEMENTS = 4096
_STEP, _LARGEST = tl.constexpr(UNPACKED_STEP), tl.constexpr(E2M1.max)


@triton.jit
def _as_e4m3(codes: tl.tensor) -> tl.tensor:
    return (((codes & 8) << 4) | ((codes & 7) << 2)).to(tl.uint8).to(tl.float8e4nv, bitcast=True)


@triton.jit
def pack_kernel(
    x: tl.tensor, gain: tl.tensor, cos: tl.tensor, sin: tl.tensor, packed: tl.tensor, scales: tl.tensor,
    unpacked: tl.tensor, eps: tl.tensor, count: tl.tensor, length: tl.tensor, heads: tl.tensor, stride: tl.tensor,
    DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """From [batch, length, heads, DIM] to [batch, heads, length, ...], which keeps each head's tokens together."""
    rows, dims = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
    inside = rows < count
    token, head, batch = rows % length, rows // length % heads, rows // length // heads
    starts = (x + (batch * length + token) * stride + head * DIM)[:, None]
    if gain is None:
        values = tl.load(starts + dims, inside[:, None], other=0.0).to(tl.float32)
    else:
        values = normed_rows(starts, gain, cos, sin, eps, token[:, None], dims, inside[:, None], DIM).to(tl.float32)
    amax = tl.max(magnitude_bits(values), axis=1)
    scale = scale_for(amax, _LARGEST)
    tl.store(scales + rows, tl.where(amax < INFINITY_BITS, scale, float("nan")), inside)

    # The grid is 0, 0.5, 1, 1.5, 2, 3, 4, 6. A code counts the midpoints passed, and a tie goes to the even one.
    y = tl.abs(values) * tl.div_rn(1.0, scale)[:, None]
    codes = tl.where(values < 0, 8, 0) + (y > 0.25) + (y >= 0.75) + (y > 1.25) + (y >= 1.75)
    codes = codes + (y > 2.5) + (y >= 3.5) + (y > 5.0)
    low, high = tl.split(tl.reshape(codes, (TILE, DIM // 2, 2)))
    pairs = rows[:, None] * (DIM // 2) + tl.arange(0, DIM // 2)[None, :]
    tl.store(packed + pairs, (low | (high << 4)).to(tl.uint8), inside[:, None])
    tl.store(unpacked + rows[:, None] * DIM + dims, _as_e4m3(codes), inside[:, None])


@triton.jit
def unpack_kernel(
    packed: tl.tensor, scales: tl.tensor, unpacked: tl.tensor, values: tl.tensor,
    count: tl.tensor, DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    inside, places = rows < count, rows * DIM + tl.arange(0, DIM)[None, :]
    pairs = tl.load(packed + rows * (DIM // 2) + tl.arange(0, DIM // 2)[None, :], inside, other=0)
    elements = _as_e4m3(tl.interleave(pairs & 15, pairs >> 4))
    tl.store(unpacked + places, elements, inside)
    scale = tl.load(scales + rows, inside, other=0.0)
    tl.store(values + places, (elements.to(tl.float32) * _STEP * scale).to(tl.bfloat16), inside)


@opaque("pack_heads")
def pack(
    x: Tensor, gain: Tensor | None = None, eps: float = 0.0, rotary: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """x [batch, length, heads, dim] → its packed bytes, scales and E4M3 copy, all [batch, heads, length, ...].

    With a gain, it is normed and rotated on the way.
    """
    x, (cos, sin) = by_token(x), (None, None) if rotary is None else rotary
    batch, length, heads, dim = x.shape
    packed = x.new_empty((batch, heads, length, dim // 2), dtype=torch.uint8)
    scales = x.new_empty((batch, heads, length), dtype=torch.float32)
    unpacked = x.new_empty((batch, heads, length, dim), dtype=torch.float8_e4m3fn)
    count, tile = scales.numel(), _TILE_ELEMENTS // dim
    launch(
        pack_kernel, (tiles(count, tile),), x, gain, cos, sin, packed, scales, unpacked, eps, count, length, heads,
        x.stride(1), DIM=dim, TILE=tile, num_warps=8,
    )  # fmt: skip
    return packed, scales, unpacked


def unpack(packed: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The E4M3 copy, for the scores, and the scaled values in BF16, for the gradient products."""
    dim = 2 * packed.shape[-1]
    unpacked = packed.new_empty((*scales.shape, dim), dtype=torch.float8_e4m3fn)
    values = packed.new_empty((*scales.shape, dim), dtype=torch.bfloat16)
    count, tile = scales.numel(), _TILE_ELEMENTS // dim
    launch(unpack_kernel, (tiles(count, tile),), packed, scales, unpacked, values, count, DIM=dim, TILE=tile)
    return unpacked, values
