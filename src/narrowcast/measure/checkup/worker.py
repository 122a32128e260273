"""The process that runs the stages. After a crash, a hang or a CUDA error that sticks, another takes its place."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

from narrowcast.measure.checkup.report import Outcome, Status

Task = Callable[[], Outcome]
_SECONDS_TO_EXIT = 10


class Worker:
    """One process serves for as long as its tasks end well, so that they share its imports and compiled kernels."""

    def __init__(self) -> None:
        self._process: multiprocessing.process.BaseProcess | None = None
        self._busy = False

    def run(self, task: Task, deadline: float) -> Outcome:
        process = self._process or self._start()
        self._busy = True
        try:
            self._pipe.send(task)
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                outcome: Outcome = self._pipe.recv()
                self._busy = False
            else:
                outcome = Outcome(Status.OUT_OF_TIME)
        except (EOFError, ConnectionError):
            process.join(_SECONDS_TO_EXIT)
            code = process.exitcode or 0
            cause = signal.Signals(-code).name if code < 0 else f"status {code}"
            outcome = Outcome(Status.FAILED, f"Its process ended with {cause}.")
        if outcome.status is not Status.DONE:
            self.stop()
        return outcome

    def stop(self) -> None:
        """An idle process ends by itself once its pipe closes, and tidies up as it goes."""
        if self._process is not None:
            self._pipe.close()
            self._process.join(0 if self._busy else _SECONDS_TO_EXIT)
            self._process.kill()
            self._process.join()
            self._process = None

    def _start(self) -> multiprocessing.process.BaseProcess:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        self._process = process
        return process


def attempt(task: Task) -> Outcome:
    try:
        return task()
    except Exception:  # a driver or a compiler can raise anything, and the report is where that belongs
        return Outcome(Status.FAILED, traceback.format_exc().strip())


def _serve(pipe: "Connection[Outcome, Task]") -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    os.dup2(2, 1)  # and has standard output to itself
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            return
        pipe.send(attempt(task))


def _end_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)
