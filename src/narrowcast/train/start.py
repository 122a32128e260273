"""Opening a run: a new one, or one that goes on from its last good checkpoint."""

import os
from pathlib import Path

from narrowcast.contract.request import Request
from narrowcast.contract.show import headline
from narrowcast.errors import CheckError, InputError
from narrowcast.messages import say
from narrowcast.run.checkpoint import Checkpoint
from narrowcast.run.folder import RunFolder
from narrowcast.run.record import Record
from narrowcast.storage import write_whole
from narrowcast.train import board
from narrowcast.train.launch import prepare
from narrowcast.train.process import engine
from narrowcast.train.trainer import Trainer


def open_run(request: Request, run: RunFolder, resume: bool) -> Trainer:
    """The caller holds the folder's claim. Nothing in it changes until the model has been built."""
    stored = run.record() if run.holds_a_run else None
    if resume and stored is None and set(request.file | request.flags) <= {"out"}:
        raise InputError(f"{run.path} was stopped before it had a contract. Repeat its whole command, with --resume.")
    launch = prepare(request, None if stored is None else run, must_fit=True)
    contract = launch.contract
    if contract.control.tensorboard:
        board.check_installed()
    say(headline(contract))

    if stored is None:
        workdir, checkpoint = os.path.relpath(Path.cwd(), run.path.resolve()), None
        record = Record(
            contract=contract, requested=launch.requested, lineage=launch.lineage, engine=engine(), workdir=workdir
        )
    else:
        checkpoint = run.last_good(contract.identity)
        record = stored.model_copy(update={"contract": contract, "engine": engine()})
    if resume:
        _announce(run, record, checkpoint)
    trainer = Trainer(run, launch, record, checkpoint, None if checkpoint else _parent_checkpoint(run, record))
    if stored is None:
        if launch.tokenizer.definition is not None:
            write_whole(run.tokenizer_file, [launch.tokenizer.definition])
        record.write(run.path)
    else:
        run.rewind(trainer.state.progress.step)
    return trainer


def _announce(run: RunFolder, record: Record, checkpoint: Checkpoint | None) -> None:
    if checkpoint is None:
        say(f"{run.path} has no checkpoint yet: starting it again from step 0.")
        return
    say(f"Resuming from step {checkpoint.step}.")
    if not run.metrics.starts_as_sealed(checkpoint.manifest["metrics"]):
        say(f"{run.metrics.path} has been damaged or edited. The lines that can still be read are kept.")
    before, now = _conditions(Record.read(checkpoint.folder)), _conditions(record)
    if changed := [f"{key} ({before.get(key)} → {value})" for key, value in now.items() if before.get(key) != value]:
        say(f"Changed since then, so the last bits may differ from an unbroken run's: {', '.join(changed)}.")


def _conditions(record: Record) -> dict[str, object]:
    control = record.contract.control
    return {
        "device": record.contract.device.model,
        "backend": control.backend,
        "compile": control.compile,
    } | record.engine


def _parent_checkpoint(run: RunFolder, record: Record) -> Checkpoint | None:
    if not record.lineage:
        return None
    parent = record.lineage[0]
    checkpoint = RunFolder(run.path.resolve() / record.workdir / parent.run).checkpoint(parent.step)
    if run.has_contract and (fault := checkpoint.fault(parent.identity)):
        raise CheckError(f"This run has no checkpoint of its own yet, and cannot start from its parent's. {fault}")
    return checkpoint
