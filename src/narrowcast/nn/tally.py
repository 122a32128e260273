"""Counting what ran, where it runs.

Eager code counts each call. In a graph that someone else compiles, each count is an operator, which adds to a tensor on
the host. In one that `nn.compiler` compiles, it is only a mark, which is taken out and counted outside the graph.
"""

from collections import Counter

import torch
from torch import Tensor

from narrowcast.opaque import opaque

_CAPACITY = 4096
_POSITIONS: dict[str, int] = {}
"""Each label's place in a tally. It only ever grows, and holds no counts itself."""


@opaque("count", mutates=("counts",), shapes=lambda counts, label, calls: None)
def _count(counts: Tensor, label: str, calls: int) -> None:
    counts.numpy()[_POSITIONS.setdefault(label, len(_POSITIONS))] += calls


@opaque("mark")
def _mark(place: str, label: str, calls: int) -> None:
    """Stands in a trace for a count that `nn.compiler` will take out."""


MARK = torch.fx.node.has_side_effect(torch.ops.narrowcast.mark.default)


class Tally:
    """Calls by label."""

    place: str | None = None
    """Its number among its block's, if `compile_counting` has that block. The compiler leaves a string as it is."""

    def __init__(self) -> None:
        self._eager, self._compiled = Counter[str](), torch.zeros(_CAPACITY, dtype=torch.int64, device="cpu")

    def add(self, label: str, calls: int = 1) -> None:
        if not torch.compiler.is_compiling():
            self.add_directly(label, calls)
        elif self.place is None:
            _count(self._compiled, label, calls)
        else:
            _mark(self.place, label, calls)

    def add_directly(self, label: str, calls: int) -> None:
        self._eager[label] += calls

    def read(self) -> dict[str, int]:
        compiled = Counter(dict(zip(_POSITIONS, self._compiled[: len(_POSITIONS)].tolist(), strict=True)))
        return dict(self._eager + compiled)
