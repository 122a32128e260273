"""Counting what ran, where it runs."""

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


class Tally:
    """Calls by label. A compiled graph's are in a host tensor, which it can update with no kernel and no sync."""

    def __init__(self) -> None:
        self._eager, self._compiled = Counter[str](), torch.zeros(_CAPACITY, dtype=torch.int64, device="cpu")

    def add(self, label: str, calls: int = 1) -> None:
        if torch.compiler.is_compiling():
            _count(self._compiled, label, calls)
        else:
            self._eager[label] += calls

    def read(self) -> dict[str, int]:
        compiled = Counter(dict(zip(_POSITIONS, self._compiled[: len(_POSITIONS)].tolist(), strict=True)))
        return dict(self._eager + compiled)
