"""Reading a tile of a matrix, or working one out from a formula, so that its wide values never reach memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowcast.backends.cuda.launch import launch, tiles
from narrowcast.backends.formulas import Gated, GatedGrad, Normed, Source

_TILE = {"TILE_ROWS": 16, "TILE_COLUMNS": 256, "num_warps": 8}


class Reading(NamedTuple):
    """A source, spelled out as the arguments that an operator in a compiled graph can take."""

    x: Tensor
    formula: str = "plain"
    other: Tensor | None = None
    gain: Tensor | None = None
    eps: float = 0.0


def reading(source: Source) -> Reading:
    if isinstance(source, Normed):
        # A tile does not span a row, so the rows are measured first: by PyTorch, which can fuse that with a sum.
        lengths = torch.linalg.vector_norm(source.x, dim=-1, dtype=torch.float32)
        return Reading(source.x, "normed", lengths, source.gain, source.eps)
    if isinstance(source, Gated):
        return Reading(source.x, "gated")
    if isinstance(source, GatedGrad):
        return Reading(source.x, "gated_grad", source.grad.contiguous())
    assert isinstance(source, Tensor)
    return Reading(source)


def shape_of(x: Tensor, formula: str) -> tuple[int, ...]:
    return (*x.shape[:-1], x.shape[-1] // 2 if formula == "gated" else x.shape[-1])


def half_of(x: Tensor, formula: str) -> int:
    """Where up begins. As an argument of its own, Triton knows how it is aligned, and reads by the vector."""
    return x.shape[-1] // 2 if formula.startswith("gated") else 0


@triton.jit
def load_tile(
    x: tl.tensor, other: tl.tensor, gain: tl.tensor, eps: tl.tensor, tile: tl.tensor, across: tl.tensor,
    height: tl.tensor, width: tl.tensor, half: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    FORMULA: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile in FP32, and its row and column numbers. These are 64-bit: a tensor may have more than 2^31 elements."""
    rows = (tile // across).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    columns = (tile % across).to(tl.int64) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    inside, starts = (rows < height) & (columns < width), x + rows * row_stride
    if FORMULA == "plain":
        values = _wide(starts + columns * column_stride, inside)
    elif FORMULA == "normed":
        length = tl.load(other + rows, rows < height, other=1.0)
        values = _wide(starts + columns * column_stride, inside) * tl.rsqrt(length * length / width + eps)
        values = tl.where(inside, values * _wide(gain + columns, columns < width), 0.0)
    elif FORMULA == "gated":
        gate = _wide(starts + columns * column_stride, inside)
        values = gate * tl.sigmoid(gate) * _wide(starts + (columns + half) * column_stride, inside)
    else:
        of_gate = columns < half
        pair = tl.where(of_gate, columns, columns - half)
        gate = _wide(starts + pair * column_stride, inside)
        up = _wide(starts + (columns + half) * column_stride, inside & of_gate)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        slope = tl.where(of_gate, (sigmoid + silu * (1 - sigmoid)) * up, silu)
        values = slope * _wide(other + rows * half + pair, inside)
    # Rounded as if it had been written, so that fusing changes no number.
    return values.to(x.dtype.element_ty).to(tl.float32), rows, columns


@triton.jit
def _wide(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


@triton.jit
def write_kernel(
    x: tl.tensor, other: tl.tensor, out: tl.tensor, across: tl.tensor, height: tl.tensor, width: tl.tensor,
    half: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    FORMULA: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    values, rows, columns = load_tile(
        x, other, None, 0.0, tl.program_id(0), across, height, width, half, row_stride, column_stride,
        FORMULA, TILE_ROWS, TILE_COLUMNS,
    )  # fmt: skip
    tl.store(out + rows * width + columns, values.to(out.dtype.element_ty), (rows < height) & (columns < width))


def write_gated(x: Tensor, formula: str, other: Tensor | None) -> Tensor:
    """SwiGLU or its gradient, for a reader that cannot work it out by itself."""
    out = x.new_empty(shape_of(x, formula))
    (height, width), across = out.shape, tiles(out.shape[1], _TILE["TILE_COLUMNS"])
    grid = (tiles(height, _TILE["TILE_ROWS"]) * across,)
    geometry = (across, height, width, half_of(x, formula), *x.stride())
    launch(write_kernel, grid, x, other, out, *geometry, FORMULA=formula, **_TILE)
    return out
