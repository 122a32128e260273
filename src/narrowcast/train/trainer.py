"""A run under way: its state, the watch that is kept on it, and its checkpoints."""

import math
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from narrowcast.errors import CheckError
from narrowcast.ranks.world import ALONE, World
from narrowcast.run.audit import persisted
from narrowcast.run.checkpoint import Checkpoint
from narrowcast.run.folder import RunFolder
from narrowcast.run.record import Record
from narrowcast.run.trace import Column, Trace, accepted, with_moves
from narrowcast.storage import write_document
from narrowcast.train import saving
from narrowcast.train.guard import Guard
from narrowcast.train.health import Health, inspect
from narrowcast.train.launch import Launch, starting_weights
from narrowcast.train.meters import Meters
from narrowcast.train.observer import Observer, starting_point
from narrowcast.train.state import Progress, StepRecord, TrainState
from narrowcast.train.validity import Course
from narrowcast.train.weights import Part

_HEALTH_SHARE = 1 / 8
"""How much of a microbatch the routine look at the sites takes. The guard, which acts on what it sees, takes all."""


class Trainer:
    """Goes on from the checkpoint `resumed`; or else begins, with the weights of `parent` if there is one."""

    def __init__(
        self,
        run: RunFolder,
        launch: Launch,
        record: Record,
        resumed: Checkpoint | None,
        parent: Checkpoint | None,
        world: World = ALONE,
    ) -> None:
        self.run, self.contract, self.record, self.world = run, launch.contract, record, world
        weights, files = world.together(lambda: starting_weights(self.contract, resumed or parent))
        self.state, self.feed, self.saved = TrainState(self.contract, weights, world), launch.feed(world.rank), resumed
        self.guard = Guard.stored({} if resumed is None else resumed.manifest)
        self.state.model.moved = self.guard.moved
        if resumed is None:
            self.course, earlier = Course(), {"parent": starting_point(self.state, weights, files)}
        else:
            manifest = resumed.manifest
            self.state.restore(Progress.stored(manifest["progress"]), partial(Part, resumed))
            self.course, earlier = Course(**manifest["course"]), manifest["observed"]
        self.observer, self.meters = Observer(self.state, launch.feed(), earlier), Meters(self.contract)
        launch.corpus.witness(self.feed.held_out.start, self.feed.held_out.stop)
        self._corpora = [launch.corpus, *launch.staged.values()]
        self.invalid: str | None = None

    def step(self) -> tuple[StepRecord, dict[str, Any]]:
        """One step, and its line of metrics."""
        step, control = self.state.progress.step + 1, self.contract.control
        self.state.model.enter(step)
        line: dict[str, Any] = self._consult_guard(step)
        if control.health_every and (step in (1, self.contract.schedule.steps) or step % control.health_every == 0):
            # It needs more than a compiled step, and is not worth a run. But a rank cannot leave it by itself.
            with suppress(*[torch.OutOfMemoryError] * (self.world.size == 1)):
                line["sites"] = self._inspect(step, microbatches=1, share=_HEALTH_SHARE).rates()
        batches = self.feed.training(step)
        self.meters.start()
        with self.observer.step():
            record = self.state.step(batches)
        line = (
            {key: value for key, value in vars(record).items() if value is not None} | self.meters.read(record) | line
        )

        now, before = (self.feed.place(n)[0].corpus.identity for n in (step, max(step - 1, 1)))
        self.course = self.course.after(record, new_data=now != before)
        if record.skipped and not record.overflow:
            # The step changed nothing, so running it again shows where it went wrong.
            line["fault"] = self._inspect(step).suspect()
            self.course = replace(self.course, first_fault=self.course.first_fault or line["fault"])
        if breach := self.course.breach(
            self.state.progress, self.contract.validity, step == self.contract.schedule.steps
        ):
            self.invalidate(breach)
        return record, line

    def _consult_guard(self, step: int) -> dict[str, Any]:
        """Any moves, for the step's line of metrics."""
        numerics, model = self.contract.precision, self.state.model
        if numerics.guard is None or step == 1 or step % numerics.guard_every:
            return {}
        self.guard = self.guard.after(self._inspect(step, microbatches=1), model, step)
        model.moved = self.guard.moved
        model.enter(step)
        moves = {move.site: move.reason for move in self.guard.moves if move.step == step}
        return {"moved": moves} if moves else {}

    def invalidate(self, reason: str) -> None:
        site = self.course.first_fault or self._inspect(self.state.progress.step).suspect()
        self.invalid = f"at step {self.state.progress.step}, {reason}. The first site to go wrong: {site}"

    def validate(self) -> float:
        with self.observer.looking_away():
            loss = self.state.evaluate(self.feed.validation())
        # The last step's damage shows in no training loss. The bar is a blind guess, since overfitting is not a fault.
        if not self.invalid and not loss <= math.log(self.contract.model.vocab) + self.contract.validity.divergence:
            self.invalidate(f"its validation loss is {loss:.3g}, far worse than a blind guess")
        return loss

    def check(self, save: bool) -> None:
        """Compare the four columns and stop on drift. A checkpoint is saved only from a run that had none."""
        columns = self.world.share(self.observer.column())
        damaged = [
            folder for own in self.world.share([str(c.folder) for c in self._corpora if c.damaged]) for folder in own
        ]
        # Any rank that saw something else speaks for the run, which then has drifted.
        rank = next((rank for rank, column in enumerate(columns) if column != columns[0]), 0)
        for suspect in dict.fromkeys([0, rank]):
            self.world.first(partial(self._compare, columns[suspect], suspect, damaged))
        if save:
            self.saved = self._save(columns[0])
            self.world.first(partial(self._compare, columns[0], 0, damaged))
            self.world.first(lambda: self.run.prune(self.contract.control.keep_checkpoints))

    def log(self, line: dict[str, Any]) -> None:
        if self.world.rank == 0:
            self.run.metrics.append(line)

    def _compare(self, observed: Column, rank: int, damaged: list[str]) -> None:
        step, saved = self.state.progress.step, 0 if self.saved is None else self.saved.step
        moves, check = self.guard.moves, {"step": step, "checkpoint": saved, "observed": observed}
        write_document(self.run.audit_file, check | {"invalid": self.invalid, "moves": list(map(asdict, moves))})
        promised = {"requested": self.record.requested, "accepted": accepted(self.contract)}
        columns = {name: with_moves(column, moves) for name, column in promised.items()} | {"observed": observed}
        if drift := Trace(columns | {"persisted": persisted(self.run, self.saved, moves)}).differences():
            who = f"rank {rank}" if self.world.size > 1 else "the run"
            lines = [f"Stopped at step {step}: {who} has drifted from its contract.", *drift.values()]
            lines += [f"The token cache {f} was damaged. --resume makes it again." for f in dict.fromkeys(damaged)]
            raise CheckError("\n  ".join(lines))

    def _save(self, observed: Column) -> Checkpoint:
        manifest = {
            "identity": self.contract.identity,
            "progress": asdict(self.state.progress),
            "course": asdict(self.course),
            "guard": asdict(self.guard),
            "observed": observed,
            "metrics": self.world.first(self.run.metrics.seal),
        }
        checkpoint = self.run.checkpoint(self.state.progress.step)
        saving.save(self.state, checkpoint, self.record, manifest)
        return checkpoint

    def _inspect(self, step: int, microbatches: int | None = None, share: float = 1.0) -> Health:
        with self.observer.looking_away():
            return inspect(self.state, self.feed.training(step)[:microbatches], share)
