"""The backends of an NVIDIA GPU."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowcast.backends.cuda.attention import PackedAttention
from narrowcast.backends.cuda.cast import cast_fp8
from narrowcast.backends.cuda.grouped import TILE_M, grouped_matmul
from narrowcast.backends.emulated import Emulated
from narrowcast.quant.quantized import Quantized
from narrowcast.quant.scaling import Delayed
from narrowcast.recipes import Cast


@dataclass(frozen=True)
class CudaEmulated(Emulated):
    """The emulated backend, but with no loop over experts: reading their boundaries would stall the GPU."""

    wide_tiles: bool

    row_alignment = TILE_M

    def grouped_matmul(self, a: Quantized, b: Quantized, ends: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
        left, right = self.grouped_operands(a, b)
        return grouped_matmul(left, right, a.scale, b.scale, ends, dtype, fast, self.wide_tiles)

    def grouped_operands(self, a: Quantized, b: Quantized) -> tuple[Tensor, Tensor]:
        return self.multiplicands(a, b)


class CudaStock(CudaEmulated):
    """FP32 and BF16, which leave nothing to emulate."""

    name = "native"


class Cuda(CudaStock):
    """FP8 on the tensor cores. A matmul with only one FP8 operand has no such instruction, and runs in BF16."""

    def quantize(
        self, x: Tensor, cast: Cast, delayed: Delayed | None, rows: bool, columns: bool
    ) -> tuple[Quantized | None, Quantized | None]:
        if not cast.element.narrow:
            return super().quantize(x, cast, delayed, rows, columns)
        frozen, pending = (None, None) if delayed is None else (delayed.frozen, delayed.pending)
        by_rows, by_columns, scale = cast_fp8(
            x, cast.element.name, cast.scaling != "none", frozen, pending, rows, columns
        )
        *stack, height, width = x.shape
        return (
            Quantized(by_rows, scale, cast, (*stack, height, width)) if rows else None,
            Quantized(by_columns, scale, cast, (*stack, width, height)) if columns else None,
        )

    def share(self, rows: Quantized, columns: Quantized) -> tuple[Quantized, Quantized]:
        return rows, columns

    def matmul(self, a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None, fast: bool) -> Tensor:
        if a.scale is None or b.scale is None:
            return super().matmul(a, b, dtype, bias, fast)
        height, width = a.shape[0], b.shape[0]
        # cuBLAS adds a bias only to a 16-bit output.
        fused = bias.to(dtype) if bias is not None and dtype.itemsize == 2 and len(b.data) == width else None
        out_dtype = torch.float32 if dtype == torch.float64 else dtype
        out = torch._scaled_mm(a.data, b.data.T, a.scale, b.scale, fused, out_dtype=out_dtype, use_fast_accum=fast)
        if out.shape != (height, width):
            out = out[:height, :width].clone(memory_format=torch.contiguous_format)
        return (out if bias is None or fused is not None else out + bias).to(dtype)

    def multiplicands(self, a: Quantized, b: Quantized) -> tuple[Tensor, Tensor]:
        """By PyTorch's own conversion, which keeps NaN: the Triton cast leaves that in the elements."""
        dtype = torch.bfloat16 if a.cast.element.narrow or b.cast.element.narrow else a.data.dtype
        return a.elements.to(dtype), b.elements.to(dtype)

    def grouped_operands(self, a: Quantized, b: Quantized) -> tuple[Tensor, Tensor]:
        return self.multiplicands(a, b) if a.scale is None or b.scale is None else (a.elements, b.elements)

    def packed_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return PackedAttention.apply(q, k, v)
