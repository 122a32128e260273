"""All experts' matmuls in one launch, with their boundaries read on the device.

PyTorch's scaled grouped matmul takes neither E5M2 nor per-tensor scales, hence a kernel of our own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowcast.backends.cuda.launch import launch, tiles
from narrowcast.backends.emulated import empty_grouped
from narrowcast.backends.opaque import opaque

TILE_M = 128
"""Each expert's tokens start at a multiple of this, so no tile has two experts' tokens."""

_TILE_K = {1: 128, 2: 64, 4: 16}
"""By the bytes in an element."""
_PROMOTE_EVERY = 128
"""Hopper's FP8 accumulator keeps about 14 bits. Unless speed is asked for, it is emptied into FP32 this often."""
_BAND = tl.constexpr(8)


@triton.jit
def grouped_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, ends: tl.tensor, a_scale: tl.tensor, b_scale: tl.tensor,
    height: tl.tensor, width: tl.tensor, depth: tl.tensor, experts: tl.tensor,
    a_row_stride: tl.tensor, a_depth_stride: tl.tensor,
    b_expert_stride: tl.tensor, b_row_stride: tl.tensor, b_depth_stride: tl.tensor,
    RAGGED_DEPTH: tl.constexpr, EXPERTS: tl.constexpr, IMPRECISE: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of a × bᵀ. The experts divide either a's rows, or the contraction (RAGGED_DEPTH)."""
    # Neighbouring programs work down a band of a's rows, so that they find each other's operands in L2.
    across = tl.cdiv(width, TILE_N)
    first = tl.program_id(0) // (_BAND * across) * _BAND
    within, band = tl.program_id(0) % (_BAND * across), tl.minimum(tl.cdiv(height, TILE_M) - first, _BAND)
    top, left = (first + within % band) * TILE_M, within // band * TILE_N
    rows = top.to(tl.int64) + tl.arange(0, TILE_M)[:, None]
    columns = left.to(tl.int64) + tl.arange(0, TILE_N)[None, :]
    inside = (rows < height) & (columns < width)

    if RAGGED_DEPTH:
        expert = tl.program_id(1)
        start = tl.multiple_of(tl.load(ends + expert - 1, expert > 0, other=0), TILE_M)
        stop = tl.multiple_of(tl.load(ends + expert), TILE_M)
        out += expert.to(tl.int64) * height * width
        own = 0
    else:
        numbers = tl.arange(0, EXPERTS)
        expert = tl.sum((tl.load(ends + numbers, numbers < experts, other=2**31 - 1) <= top).to(tl.int32))
        if expert == experts:
            tl.store(out + rows * width + columns, 0.0, inside)
            return
        start, stop, own = 0, depth, expert.to(tl.int64)
        b += own * b_expert_stride

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for position in range(start, stop, TILE_K):
        k = position + tl.arange(0, TILE_K).to(tl.int64)
        a_inside, b_inside = (rows < height) & (k[None, :] < depth), (columns < width) & (k[:, None] < depth)
        a_tile = tl.load(a + rows * a_row_stride + k[None, :] * a_depth_stride, a_inside, other=0.0)
        b_tile = tl.load(b + columns * b_row_stride + k[:, None] * b_depth_stride, b_inside, other=0.0)
        total = tl.dot(a_tile, b_tile, total, input_precision="ieee", max_num_imprecise_acc=IMPRECISE)

    scale = 1.0
    if a_scale is not None:
        scale *= tl.load(a_scale)
    if b_scale is not None:
        scale *= tl.load(b_scale + own)
    result = (total * scale).to(out.dtype.element_ty)
    tl.store(out + rows * width + columns, result, inside)


@opaque("grouped_matmul")
def grouped_matmul(
    a: Tensor, b: Tensor, a_scale: Tensor | None, b_scale: Tensor | None, ends: Tensor,
    dtype: torch.dtype, fast: bool, wide_tiles: bool,
) -> Tensor:  # fmt: skip
    """See `Backend.grouped_matmul`. A stack has a scale for each expert. Wide tiles take 144 KB of shared memory."""
    out = empty_grouped(a, b, ends, dtype)
    (height, width), size = out.shape[-2:], a.element_size()
    promoting = size == 1 and not fast
    # Promotion needs a second accumulator, and FP32 has no tensor cores: neither leaves registers for a wide tile.
    tile_n = 64 if size == 4 else 256 if wide_tiles and not promoting else 128
    launch(
        grouped_kernel, (tiles(height, TILE_M) * tiles(width, tile_n), len(ends) if b.ndim == 2 else 1),
        a, b, out, ends, a_scale, b_scale, height, width, a.shape[-1], len(ends),
        *a.stride(), b.stride(0) if b.ndim == 3 else 0, *b.stride()[-2:],
        RAGGED_DEPTH=b.ndim == 2, EXPERTS=triton.next_power_of_2(len(ends)),
        IMPRECISE=_PROMOTE_EVERY if promoting else None,
        TILE_M=TILE_M, TILE_N=tile_n, TILE_K=_TILE_K[size], num_warps=8, num_stages=3,
        maxnreg=255 if size == 4 else None,  # left to itself, ptxas stops FP32 at 128 and spills
    )  # fmt: skip
    return out
