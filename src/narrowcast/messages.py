"""Messages go to standard error, which leaves standard output to the result."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress


def say(message: str) -> None:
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
