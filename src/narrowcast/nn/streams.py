"""The state of stochastic rounding: a key for each operand, set by the seed, the rank, the site and the step.

A gradient's key also moves on with each backward pass, so every microbatch gets fresh bits. A forward pass may be
recomputed, so it moves no key.
"""

from collections.abc import Mapping

import torch

from narrowcast.quant.noise import MULTIPLIERS, STRIDE, key_for, wrapped


class Stream:
    def __init__(self, device: torch.device) -> None:
        self.seed([0, 0], device)

    def seed(self, words: list[int], device: torch.device) -> None:
        self._words = words
        self.origin = torch.tensor(words, dtype=torch.int32, device=device)
        self.key = self.origin.clone()

    def advance(self) -> None:
        self.key.add_(STRIDE)

    def move(self, device: torch.device) -> None:
        if self.key.is_meta:
            self.seed(self._words, device)
        self.origin, self.key = self.origin.to(device), self.key.to(device)


class Streams:
    def __init__(self, streams: Mapping[str, Stream], seed: int) -> None:
        self.seed, self._streams = seed, list(streams.values())
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        for name, stream in streams.items():
            stream.seed(key_for(seed, torch.distributed.get_rank() if distributed else 0, name), stream.key.device)

    def __len__(self) -> int:
        return len(self._streams)

    def begin(self, step: int) -> None:
        if keys := [stream.key for stream in self._streams]:
            torch._foreach_copy_(keys, [stream.origin for stream in self._streams])
            torch._foreach_add_(keys, wrapped(step * MULTIPLIERS[0]))
