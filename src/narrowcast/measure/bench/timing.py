"""Timing candidates in turn, so that whatever else the machine does falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Work = Callable[[], object]
Candidates = Mapping[str, Work]
"""The first is the baseline."""

_WARM_UPS, _MIN_ROUNDS, _MAX_ROUNDS = 2, 4, 60
_SAMPLE_SECONDS, _ROW_SECONDS = 0.02, 2.0


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: float
    """The median for one call."""
    speedup: float
    """The median, over the rounds, of the baseline's time ÷ this one's."""
    low: float
    high: float
    """The quartiles of that ratio."""


def interleave(candidates: Candidates, device: torch.device) -> list[Timing]:
    def clock(work: Work, calls: int) -> float:
        _wait_for(device)
        started = time.perf_counter()
        for _ in range(calls):
            work()
        _wait_for(device)
        return (time.perf_counter() - started) / calls

    warm = [min(clock(work, 1) for _ in range(_WARM_UPS)) for work in candidates.values()]
    calls = max(1, int(_SAMPLE_SECONDS / max(warm)))
    rounds = min(max(int(_ROW_SECONDS / (calls * sum(warm))), _MIN_ROUNDS), _MAX_ROUNDS)
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    names = list(candidates)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(clock(candidates[name], calls))

    def timing(name: str) -> Timing:
        ratios = [base / own for base, own in zip(samples[names[0]], samples[name], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        return Timing(name, statistics.median(samples[name]), middle, low, high)

    return [timing(name) for name in names]


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
