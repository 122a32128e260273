"""Counting what ran, where it runs."""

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
    """Calls by label. They are kept in a host tensor, which a compiled graph can update with no kernel and no sync."""

    def __init__(self) -> None:
        self._counts = torch.zeros(_CAPACITY, dtype=torch.int64, device="cpu")

    def add(self, label: str, calls: int = 1) -> None:
        _count(self._counts, label, calls)

    def read(self) -> dict[str, int]:
        counts = self._counts[: len(_POSITIONS)].tolist()
        return {label: counts[position] for label, position in _POSITIONS.items() if counts[position]}
