"""The metrics again, for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from narrowcast.errors import InputError


def check_installed() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs tensorboard, which is not installed. Run: pip install tensorboard")


@contextmanager
def board(folder: Path | None, first_step: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that logs a line of metrics. Steps from `first_step` on replace any logged before."""
    if folder is None:
        yield lambda line: None
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder), purge_step=first_step) as writer:

        def log(line: dict[str, Any]) -> None:
            scalars = {key: value for key, value in line.items() if isinstance(value, int | float) and key != "step"}
            for site, kinds in line.get("sites", {}).items():
                scalars |= {f"{kind}/{site}/{x}": rate for kind, rates in kinds.items() for x, rate in rates.items()}
            for tag, value in scalars.items():
                writer.add_scalar(tag, value, line["step"])

        yield log
