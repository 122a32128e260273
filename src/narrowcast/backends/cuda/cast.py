"""The FP8 cast: one read of a tensor, or of the inputs of a formula, gives both orientations and the amax.

An amax travels as the bits of its FP32 value. As integers those keep their order, and NaN and Inf come out on top,
where a floating-point max would drop NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowcast.backends.cuda.launch import launch, tiles
from narrowcast.backends.cuda.rounding import clamped
from narrowcast.backends.cuda.tiles import half_of, load_tile, shape_of
from narrowcast.formats import FORMATS
from narrowcast.opaque import opaque
from narrowcast.quant import scaling
from narrowcast.quant.rounding import DTYPES

ALIGNMENT = 16
"""cuBLAS wants both sides of an FP8 matrix to be multiples of this, so the cast pads them with zeros."""

_TILE = {"TILE_ROWS": 64, "TILE_COLUMNS": 64, "num_warps": 8}
_PARTIALS = 1024
_MIN_SCALE_BITS = tl.constexpr(torch.tensor(scaling.MIN_SCALE, device="cpu").view(torch.int32).item())
INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(amax_bits: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """The twin of `quant.scaling.scale_for`. `/` would be approximate."""
    scale = tl.div_rn(amax_bits.to(tl.float32, bitcast=True), LARGEST)
    return tl.maximum(magnitude_bits(scale), _MIN_SCALE_BITS).to(tl.float32, bitcast=True)


@triton.jit
def amax_kernel(
    x: tl.tensor, frozen: tl.tensor, partials: tl.tensor, count: tl.tensor,
    other: tl.tensor, gain: tl.tensor, eps: tl.tensor, across: tl.tensor, height: tl.tensor, width: tl.tensor,
    half: tl.tensor, matrix_stride: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    FORMULA: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program's amax over its share of `count` tiles. Under a frozen scale it reads nothing."""
    matrix = tl.program_id(1).to(tl.int64)
    if frozen is not None:
        count = tl.where(tl.load(frozen + matrix) > 0, 0, count)
    x += matrix * matrix_stride
    amax = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.int32)
    for tile in range(tl.program_id(0), count, tl.num_programs(0)):
        values, _, _ = load_tile(
            x, other, gain, eps, tl.cast(tile, tl.int32), across, height, width, half, row_stride, column_stride,
            FORMULA, TILE_ROWS, TILE_COLUMNS,
        )  # fmt: skip
        amax = tl.maximum(amax, magnitude_bits(values))
    tl.store(partials + matrix * tl.num_programs(0) + tl.program_id(0), tl.max(amax))


@triton.jit
def cast_kernel(
    x: tl.tensor, by_rows: tl.tensor, by_columns: tl.tensor, scales: tl.tensor,
    frozen: tl.tensor, pending: tl.tensor, partials: tl.tensor, partial_count: tl.tensor,
    other: tl.tensor, gain: tl.tensor, eps: tl.tensor, across: tl.tensor, height: tl.tensor, width: tl.tensor,
    half: tl.tensor, matrix_stride: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    padded_height: tl.tensor, padded_width: tl.tensor, LARGEST: tl.constexpr, PARTIALS: tl.constexpr,
    FORMULA: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile, matrix = tl.program_id(0), tl.program_id(1).to(tl.int64)
    values, rows, columns = load_tile(
        x + matrix * matrix_stride, other, gain, eps, tile, across, height, width, half, row_stride, column_stride,
        FORMULA, TILE_ROWS, TILE_COLUMNS,
    )  # fmt: skip
    scale = tl.full((), 1.0 if partials is None else 0.0, tl.float32)
    if frozen is not None:
        scale = tl.load(frozen + matrix)
    if partials is not None:  # noqa: SIM102 (this one is decided when compiling, and the next when running)
        if scale == 0:
            slots = tl.arange(0, PARTIALS)
            found = tl.load(partials + matrix * partial_count + slots, slots < partial_count, other=0)
            scale = scale_for(tl.max(found), LARGEST)
    tl.store(scales + matrix, scale, tile == 0)
    bits = magnitude_bits(values)
    if pending is not None:
        tl.atomic_max(pending.to(tl.pointer_type(tl.int32)) + matrix, tl.max(bits), sem="relaxed")

    scaled = clamped(values * tl.div_rn(1.0, scale), -LARGEST, LARGEST)
    scaled = tl.where(bits < INFINITY_BITS, scaled, float("nan"))
    start, inside = matrix * padded_height * padded_width, (rows < padded_height) & (columns < padded_width)
    elements = scaled.to((by_columns if by_rows is None else by_rows).dtype.element_ty)
    if by_rows is not None:
        tl.store(by_rows + start + rows * padded_width + columns, elements, inside)
    if by_columns is not None:
        tl.store(by_columns + start + columns * padded_height + rows, elements, inside)


@opaque("cast_fp8", mutates=("pending",))
def cast_fp8(
    x: Tensor, element: str, scaled: bool, frozen: Tensor | None, pending: Tensor | None, rows: bool, columns: bool,
    formula: str = "plain", other: Tensor | None = None, gain: Tensor | None = None, eps: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The padded elements of `x` and of its transpose (each empty unless asked for), and the scale.

    x: [rows, columns] or [experts, rows, columns], with any strides. The last four arguments are a `Reading`'s.
    """
    *stack, height, width = shape_of(x, formula)
    padded_height, padded_width = (torch.sym_max(tiles(side, ALIGNMENT), 1) * ALIGNMENT for side in (height, width))
    by_rows = x.new_empty((*stack, padded_height, padded_width) if rows else 0, dtype=DTYPES[element])
    by_columns = x.new_empty((*stack, padded_width, padded_height) if columns else 0, dtype=DTYPES[element])
    scales = x.new_empty((*stack, 1, 1) if stack else (), dtype=torch.float32)

    matrices, across = stack[0] if stack else 1, tiles(padded_width, _TILE["TILE_COLUMNS"])
    count = tiles(padded_height, _TILE["TILE_ROWS"]) * across
    strides = (x.stride(0) if stack else 0, x.stride(-2), x.stride(-1))
    source = (other, gain, eps, across, height, width, half_of(x, formula), *strides)
    partials, partial_count = None, torch.sym_min(count, _PARTIALS)
    if scaled:
        partials = x.new_empty((matrices, _PARTIALS), dtype=torch.int32)
        launch(amax_kernel, (partial_count, matrices), x, frozen, partials, count, *source, FORMULA=formula, **_TILE)
    launch(
        cast_kernel, (count, matrices), x, by_rows if rows else None, by_columns if columns else None, scales,
        frozen, pending, partials, partial_count, *source, padded_height, padded_width,
        LARGEST=FORMATS[element].max, PARTIALS=_PARTIALS, FORMULA=formula, **_TILE,
    )  # fmt: skip
    return by_rows, by_columns, scales
