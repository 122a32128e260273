"""One candidate under one seed: an ordinary, audited run that takes its steps a window at a time."""

import gc
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from io import StringIO
from typing import Any

from narrowcast.contract.request import Request
from narrowcast.errors import CheckError
from narrowcast.measure.ablate.footprint import peak_memory
from narrowcast.ranks.world import ALONE, World
from narrowcast.run.folder import RunFolder
from narrowcast.train.start import open_run
from narrowcast.train.trainer import Trainer


@dataclass
class Runner:
    request: Request
    run: RunFolder
    world: World = ALONE
    lines: list[dict[str, Any]] = field(default_factory=list)
    fault: str | None = None
    """Why it dropped out."""
    peak_memory: int | None = None
    _trainer: Trainer | None = None

    @property
    def val_loss(self) -> float | None:
        return self.lines[-1].get("val_loss") if self.lines and not self.fault else None

    def take(self, steps: range, then_leave: bool) -> dict[int, float]:
        """Each step's seconds. With `then_leave` it waits on the disk for its next turn, and frees its memory."""
        if self.fault is not None:
            return {}
        if self._trainer is None:
            with redirect_stderr(StringIO()):  # each run would introduce itself, at every swap
                self._trainer = open_run(self.request, self.run, bool(self.lines), self.world)
        last = steps[-1] == self._trainer.contract.schedule.steps
        try:
            self._advance(self._trainer, steps, last, save=then_leave and not last)
        except CheckError as drift:
            self.fault = f"it failed its audit: {' '.join(str(drift).split())}"
        if then_leave or last or self.fault:
            self.release()
        return {} if self.fault else {line["step"]: line["seconds"] for line in self.lines[-len(steps) :]}

    def release(self) -> None:
        self._trainer = None
        gc.collect()

    def _advance(self, trainer: Trainer, steps: range, last: bool, save: bool) -> None:
        for step in steps:
            record, line = trainer.step()
            if last and step == steps[-1]:
                line["val_loss"] = trainer.validate()
            trainer.log(line)
            self.lines.append(line)
            if record.skipped and not record.overflow:
                self.fault = f"step {step} was not finite: see {line['fault']}"
            elif trainer.invalid:
                self.fault = trainer.invalid
            if self.fault:
                break
        if steps[0] == 1 or last or save or self.fault:
            trainer.check(save and not self.fault)
        if last and not self.fault:
            trainer.observer.close()
            self.peak_memory = peak_memory(trainer.state, trainer.feed.training(steps[-1])[0])
