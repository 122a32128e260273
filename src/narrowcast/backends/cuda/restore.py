"""A narrow activation back to its wide dtype, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowcast.backends.cuda.launch import launch, tiles
from narrowcast.backends.cuda.replay import kernel_op

_ROWS = 32


@triton.jit
def restore_kernel(
    out: tl.tensor, data: tl.tensor, scales: tl.tensor, height: tl.tensor, width: tl.tensor, stride: tl.tensor,
    across: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes four blocks of each of its rows: the width of a tile of scales."""
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    tile, blocks = tl.program_id(0) % across, tl.arange(0, 4)[None, :, None]
    columns = tile * 128 + blocks * 32 + tl.arange(0, 32)[None, None, :]
    exponents = tl.load(scales + (rows // 128 * across + tile) * 512 + rows % 32 * 16 + rows // 32 % 4 * 4 + blocks)
    # Exponent 0 is 2^-127, which FP32 holds as a subnormal, and 255 is NaN.
    bits = (exponents.to(tl.int32) << 23) | tl.where((exponents == 0) | (exponents == 255), 1 << 22, 0)
    inside = (rows < height) & (columns < width)
    elements = tl.load(data + rows * stride + columns, inside, other=0.0).to(tl.float32)
    values = elements * bits.to(tl.float32, bitcast=True)
    tl.store(out + rows * width + columns, values.to(out.dtype.element_ty), inside)


@kernel_op("restore_mxfp8")
def restore_mxfp8(data: Tensor, scales: Tensor, height: int, width: int, dtype: torch.dtype) -> Tensor:
    """From one orientation of `cast_blocks`."""
    out, across = data.new_empty((height, width), dtype=dtype), scales.shape[1]
    launch(
        restore_kernel, (tiles(height, _ROWS) * across,), out, data, scales.view(torch.uint8), height, width,
        data.stride(0), across, ROWS=_ROWS, num_warps=8,
    )  # fmt: skip
    return out
