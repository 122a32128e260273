from pathlib import Path
from typing import Annotated

from typer import Option

from narrowcast.cli.options import DeviceName, Json, answer
from narrowcast.errors import InputError, one_of
from narrowcast.hardware import TARGETS


def doctor(
    target: Annotated[
        str | None, Option(help=f"Check the kernels for a GPU that need not be here: {', '.join(TARGETS)}.")
    ] = None,
    out: Annotated[Path | None, Option(help="With --target, keep the .ptx files in this folder.")] = None,
    device: DeviceName = "auto",
    as_json: Json = False,
) -> None:
    """Show what this device runs natively and why not the rest, and check each native path."""
    if target is None and out is not None:
        raise InputError("--out keeps the PTX that --target compiles. Add a target, such as --target sm_90.")
    if target is None:
        from narrowcast.measure.doctor import examine_device

        findings = examine_device(device)
    else:
        one_of("target", target, TARGETS)
        from narrowcast.measure.doctor import examine_target

        findings = examine_target(TARGETS[target], out)
    answer(as_json, findings.as_json(), findings.as_text(), findings.ok)
