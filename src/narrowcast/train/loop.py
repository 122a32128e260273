"""The training loop."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

from narrowcast.contract.request import Request
from narrowcast.contract.show import headline
from narrowcast.data.windows import Windows
from narrowcast.train.checkpoint import save
from narrowcast.train.folder import RunFolder, fresh_folder
from narrowcast.train.launch import prepare
from narrowcast.train.process import engine
from narrowcast.train.progress import progress_display, say
from narrowcast.train.state import TrainState


@dataclass(frozen=True)
class Outcome:
    identity: str
    out: str
    steps: int
    loss: float
    val_loss: float
    """In nats a token."""
    skipped: int
    valid: bool
    reason: str
    """Why the run is not valid."""


def train(request: Request) -> Outcome:
    if (out := request.asked("out", None)) is not None:
        RunFolder(Path(str(out))).check_unused()
    contract, corpus = prepare(request)
    schedule, every = contract.schedule, contract.control.validate_every
    windows = Windows(corpus.tokens, contract.held_out, schedule.sequence, schedule.seed)
    state = TrainState(contract)
    run = fresh_folder(contract.body) if contract.control.out is None else RunFolder(Path(contract.control.out))
    run.create(contract, engine())
    say(headline(contract))

    reason = ""
    with progress_display(schedule, done=0) as show:
        for step in range(1, schedule.steps + 1):
            starts = (state.progress.windows + n * schedule.microbatch for n in range(schedule.accumulation_at(step)))
            record = state.step([windows.training(start, schedule.microbatch) for start in starts])
            if state.progress.skipped > contract.validity.max_skipped:
                reason = f"{state.progress.skipped} steps were not finite"
            line = asdict(record)
            if reason or step == schedule.steps or (every and step % every == 0):
                line["val_loss"] = state.evaluate(windows.validation(schedule.microbatch))
            run.append_metrics(line)
            show(record)
            if reason:
                break
    save(state, run.checkpoint_folder(record.step))
    if not reason and not math.isfinite(line["val_loss"]):
        reason = "the validation loss is not finite"
    return Outcome(
        contract.identity,
        str(run.path),
        record.step,
        record.loss,
        line["val_loss"],
        state.progress.skipped,
        not reason,
        reason,
    )
