"""What the layers ask of a backend."""

from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor

from narrowcast.casts import Cast
from narrowcast.quant.quantized import Quantized
from narrowcast.quant.scaling import Delayed
from narrowcast.recipes import Operand

BothWays = tuple[Quantized | None, Quantized | None]


class Backend(Hashable, Protocol):
    """Every matmul is a × bᵀ: both operands have the contraction axis last."""

    @property
    def name(self) -> str:
        """`native` or `emulated`."""

    @property
    def row_alignment(self) -> int:
        """In a grouped matmul, each expert's rows must start at a multiple of this."""

    def quantize(
        self, x: Tensor, cast: Cast, delayed: Delayed | None, rows: bool, columns: bool, key: Tensor | None = None
    ) -> BothWays:
        """`x` if `rows` and its transpose if `columns`. x: [rows, columns] or [experts, rows, columns].

        `key` is for stochastic rounding: see `quant.noise`. Call `packed()` on a result that is to be kept.
        """

    def restore(self, q: Quantized, dtype: torch.dtype) -> Tensor:
        """`q.dequantize`, in the form that compiles best on this device."""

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


def both_ways(
    backend: Backend,
    x: Tensor,
    operand: Operand,
    delayed: Delayed | None,
    rows: bool,
    columns: bool,
    key: Tensor | None,
) -> BothWays:
    """An operand in the orientations asked for: in one pass, where their casts agree. Each comes from `x` itself."""

    def under(cast: Cast, rows: bool, columns: bool) -> BothWays:
        return backend.quantize(x, cast, delayed if cast.scale == "delayed" else None, rows, columns, key)

    if rows and columns and operand.rows.spec != operand.columns.spec:
        return under(operand.rows, True, False)[0], under(operand.columns, False, True)[1]
    return under(operand.rows if rows else operand.columns, rows, columns)
