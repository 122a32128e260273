"""Ctrl-C and SIGTERM ask a run to stop. It finishes its step and saves first."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from narrowcast.messages import say_from_a_handler
from narrowcast.ranks.interrupts import on_interrupt
from narrowcast.ranks.world import World

_ECHO_SECONDS = 1.0
"""A wrapper such as make passes on a Ctrl-C that the terminal has also delivered. That is not a second one."""


@dataclass
class Stop:
    signal: int | None = None
    at: float = 0.0

    def ask(self, number: int, _: object) -> None:
        if self.signal is None:
            self.signal, self.at = number, time.monotonic()
            say_from_a_handler("Stopping once the work in hand is done and saved. Ctrl-C again stops at once.")
        elif number == signal.SIGINT and time.monotonic() - self.at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def on_any_rank(self, world: World) -> int | None:
        """A signal to one rank stops them all."""
        return int(world.largest(self.signal or 0)[0]) or None


@contextmanager
def stop_requests() -> Iterator[Stop]:
    stop = Stop()
    with on_interrupt(stop.ask):
        yield stop
