"""Showing how a run goes: a live bar on a terminal, and an occasional line in a log."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from narrowcast.contract.settings import Schedule
from narrowcast.messages import is_muted, occasionally, say
from narrowcast.train.state import StepRecord

_RECENT_STEPS = 20


@contextmanager
def progress_display(schedule: Schedule, first: int, last: int) -> Iterator[Callable[[StepRecord], None]]:
    recent: deque[StepRecord] = deque(maxlen=_RECENT_STEPS)
    microbatches_left = sum(map(schedule.accumulation_at, range(first, last + 1)))
    console, report = Console(stderr=True, quiet=is_muted()), occasionally()
    bar = Progress(BarColumn(), TextColumn("{task.description}"), console=console)
    task = bar.add_task("starting", total=schedule.steps, completed=first - 1)

    def show(record: StepRecord) -> None:
        nonlocal microbatches_left
        recent.append(record)
        microbatches_left -= record.accumulation
        # The median, because the first step also compiles and warms up.
        pace = sorted(r.seconds / r.accumulation for r in recent)[(len(recent) - 1) // 2]
        status = (
            f"step {record.step}/{schedule.steps}  loss {record.loss:.4f}  "
            f"{record.tokens / record.accumulation / pace:,.0f} tokens/s  "
            f"{timedelta(seconds=round(microbatches_left * pace))} left"
        )
        if console.is_terminal:
            bar.update(task, completed=record.step, description=status)
        else:
            (say if record.step == last else report)(status)

    if console.is_terminal:
        with bar:
            yield show
    else:
        yield show
