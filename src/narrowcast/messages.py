"""Messages go to standard error, which leaves standard output to the result."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress

_muted = False


def mute(muted: bool) -> None:
    """Of a job's ranks, only the first speaks."""
    global _muted
    _muted = muted


def is_muted() -> bool:
    return _muted


def say(message: str) -> None:
    if _muted:
        return
    with suppress(OSError):  # a closed terminal or a full log should not end a run
        print(message, file=sys.stderr, flush=True)


def occasionally(seconds: float = 10) -> Callable[[str], None]:
    """A `say` that drops whatever comes sooner than this after its last message."""
    last = -math.inf

    def report(message: str) -> None:
        nonlocal last
        if time.monotonic() - last > seconds:
            last = time.monotonic()
            say(message)

    return report
