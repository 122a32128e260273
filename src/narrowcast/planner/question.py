"""What a plan is asked, once its options have been read and checked."""

from dataclasses import dataclass

from narrowcast.planner.measured import Measured
from narrowcast.planner.memory import Levers
from narrowcast.planner.workload import Workload


@dataclass(frozen=True)
class Question:
    workload: Workload
    tokens: int
    levers: Levers
    gpus: int | None
    days: float | None
    mfu: float | None
    link: float | None
    accumulation: int
    disk: float
    years: float
    electricity: float
    measured: Measured | None
