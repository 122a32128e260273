"""Messages go to standard error, which leaves standard output to the result."""

import sys
from contextlib import suppress


def say(message: str) -> None:
    with suppress(OSError):  # a closed terminal or a full log should not end a run
        print(message, file=sys.stderr, flush=True)
