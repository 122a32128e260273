"""A token stream cut into windows: the end is held out, and the rest is read in a seeded order."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.corpus import Tokens

Batch = NDArray[np.int64]
"""[windows, sequence + 1]: each window has the token after it, as its last target."""


class Windows:
    def __init__(self, tokens: Tokens, held_out: int, sequence: int, seed: int) -> None:
        self._training, self._validation = tokens[:-held_out], tokens[-held_out:]
        self._sequence, self._seed = sequence, seed
        self.per_epoch = (len(self._training) - 1) // sequence

    def training(self, position: int, count: int) -> Batch:
        """The `count` windows that follow the first `position` of a run. Each epoch has all of them, once."""
        places = (divmod(place, self.per_epoch) for place in range(position, position + count))
        return self._read(self._training, (shuffled(i, self.per_epoch, f"{self._seed} {epoch}") for epoch, i in places))

    def validation(self, count: int) -> Iterator[Batch]:
        """All held-out windows, `count` at a time."""
        windows = range((len(self._validation) - 1) // self._sequence)
        return (self._read(self._validation, windows[start : start + count]) for start in windows[::count])

    def _read(self, tokens: Tokens, windows: Iterable[int]) -> Batch:
        size = self._sequence
        return np.stack([tokens[window * size : (window + 1) * size + 1] for window in windows]).astype(np.int64)


def shuffled(index: int, count: int, key: str) -> int:
    """Item `index` of a keyed permutation of range(count), in constant memory and with no state to save.

    A Feistel network permutes a range of 4ⁿ; walking on from any value past `count` makes it a permutation of ours.
    """
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(4):
            noise = int.from_bytes(hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest())
            left, right = right, left ^ (noise & mask)
        index = left << half | right
        if index < count:
            return index
