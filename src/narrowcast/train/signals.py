"""Ctrl-C and SIGTERM ask a run to stop. It finishes its step and saves first."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_ECHO_SECONDS = 1.0
"""A wrapper such as make passes on a Ctrl-C that the terminal has also delivered. That is not a second one."""


@dataclass
class Stop:
    signal: int | None = None
    at: float = 0.0

    def ask(self, number: int, _: object) -> None:
        if self.signal is None:
            self.signal, self.at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.at > _ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def stop_requests() -> Iterator[Stop]:
    stop = Stop()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, stop.ask) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
