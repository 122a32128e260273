"""Opening a run: a new one, or one that goes on from its last good checkpoint."""

import os
import shutil
from pathlib import Path
from typing import Any

from narrowcast.contract.request import Request
from narrowcast.contract.show import headline
from narrowcast.errors import CheckError, InputError
from narrowcast.messages import say
from narrowcast.models.hub import companions
from narrowcast.run.checkpoint import Checkpoint
from narrowcast.run.folder import RunFolder
from narrowcast.run.record import Ancestor, Record
from narrowcast.storage import write_whole
from narrowcast.train import board
from narrowcast.train.launch import prepare
from narrowcast.train.process import check_compiler, engine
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
    if contract.control.compile:
        check_compiler(contract.device)
    say(headline(contract))

    workdir, checkpoint = os.path.relpath(Path.cwd(), run.path.resolve()), run.last_good(contract.identity)
    requested, lineage = (
        (launch.requested, _seen_from(run, launch.lineage)) if stored is None else (stored.requested, stored.lineage)
    )
    record = Record(contract=contract, requested=requested, lineage=lineage, engine=engine(), workdir=workdir)
    if resume:
        _announce(run, record, checkpoint)
    trainer = Trainer(run, launch, record, checkpoint, None if checkpoint else _parent_checkpoint(run, record))
    if stored is None:
        if launch.tokenizer.definition is not None:
            write_whole(run.tokenizer_file, [launch.tokenizer.definition])
        _keep_companions(run, record)
        record.write(run.path)
    else:
        run.rewind(trainer.state.progress.step)
        if _lasting(record) != _lasting(stored):
            record.write(run.path)
    return trainer


def _keep_companions(run: RunFolder, record: Record) -> None:
    """A pretrained model's chat template and the like, which an export needs after the original may have gone."""
    inputs, files = record.contract.inputs, []
    if record.lineage and inputs.model:
        files = list(RunFolder(run.path.resolve() / record.lineage[0].run).companions.glob("*"))
    elif inputs.model and inputs.tokenizer == inputs.model:
        files = companions(inputs.model)
    for path in files:
        run.companions.mkdir(exist_ok=True)
        shutil.copyfile(path, run.companions / path.name)


def _seen_from(run: RunFolder, lineage: tuple[Ancestor, ...]) -> tuple[Ancestor, ...]:
    if not lineage or Path(lineage[0].run).is_absolute():
        return lineage
    relative = os.path.relpath(Path(lineage[0].run).resolve(), run.path.resolve())
    return (lineage[0].model_copy(update={"run": relative}), *lineage[1:])


def _lasting(record: Record) -> dict[str, Any]:
    """The settings that the next resume will inherit. It must not forget where the data went, or what to keep."""
    return record.contract.settings | {"out": None, "stop_after": None}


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
    checkpoint = RunFolder(run.path.resolve() / parent.run).checkpoint(parent.step)
    if run.has_contract and (fault := checkpoint.fault(parent.identity)):
        raise CheckError(f"This run has no checkpoint of its own yet, and cannot start from its parent's. {fault}")
    return checkpoint
