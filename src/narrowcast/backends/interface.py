"""What the layers ask of a backend."""

from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor

from narrowcast.quant.quantized import Quantized
from narrowcast.quant.scaling import Delayed
from narrowcast.recipes import Cast


class Backend(Hashable, Protocol):
    """Every matmul is a × bᵀ: both operands have the contraction axis last."""

    @property
    def name(self) -> str:
        """`native` or `emulated`."""

    @property
    def row_alignment(self) -> int:
        """In a grouped matmul, each expert's rows must start at a multiple of this."""

    def quantize(
        self, x: Tensor, cast: Cast, delayed: Delayed | None, rows: bool, columns: bool
    ) -> tuple[Quantized | None, Quantized | None]:
        """`x` if `rows` and its transpose if `columns`. x: [rows, columns] or [experts, rows, columns]."""

    def share(self, rows: Quantized, columns: Quantized) -> tuple[Quantized, Quantized]:
        """Both orientations of one cast are about to be multiplied and dropped: do once what both would need."""

    def matmul(self, a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None, fast: bool) -> Tensor:
        """[m, k] × [n, k] → [m, n]. `fast` allows an accumulator with fewer bits than FP32."""

    def grouped_matmul(self, a: Quantized, b: Quantized, ends: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
        """One matmul for each expert, whose tokens stop at `ends` (int32, cumulative).

        [tokens, k] × [experts, n, k] → [tokens, n], with zeros past the last expert's rows; or
        [m, tokens] × [n, tokens] → [experts, m, n], with zeros for an expert that has no tokens.
        """

    def packed_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention with Q and K in FP4; differentiable. All are [batch, sequence, heads, head_dim]."""
