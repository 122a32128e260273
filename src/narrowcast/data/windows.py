"""Stretches of a token stream cut into windows, and a seeded order for them."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from narrowcast.data.corpus import Corpus

Batch = NDArray[np.int64]
"""[windows, sequence + 1]: each window has the token after it, as its last target."""


class Windows:
    def __init__(self, corpus: Corpus, spans: Sequence[range], sequence: int) -> None:
        self.corpus, self.length = corpus, sequence + 1
        self._starts = [span[: max(len(span) - sequence, 0) : sequence] for span in spans]
        self._before = [0, *accumulate(map(len, self._starts))]

    def __len__(self) -> int:
        return self._before[-1]

    def start(self, index: int) -> int:
        span = bisect_right(self._before, index) - 1
        return self._starts[span][index - self._before[span]]

    def shuffled_starts(self, position: int, count: int, seed: int) -> list[int]:
        """Where the `count` windows after the first `position` begin. Each epoch has all the windows, once."""
        places = (divmod(place, len(self)) for place in range(position, position + count))
        return [self.start(shuffled(index, len(self), f"{seed} {epoch}")) for epoch, index in places]

    def read(self, starts: Iterable[int]) -> Batch:
        return np.stack([self.corpus.tokens[start : start + self.length] for start in starts]).astype(np.int64)


@lru_cache(maxsize=4096)  # the audit asks again for each window of a step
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
