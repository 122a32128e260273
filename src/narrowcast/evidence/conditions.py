"""What a measurement is bound to: the whole contract, but for the varied axis and what cannot change speed."""

import hashlib
import json
import shlex
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from narrowcast.contract.contract import Contract
from narrowcast.contract.request import Request
from narrowcast.hardware import Device
from narrowcast.recipes import ATTENTIONS, RECIPES

PACKAGE = Path(__file__).parents[1]
NUMERICAL_CODE = (
    "formats.py", "recipes.py", "contract/bodies.toml", "quant/*.py", "backends/**/*.py", "nn/*.py", "models/*.py",
    "train/state.py", "train/process.py",
)  # fmt: skip
_OF_ONE_RUN = ("out", "stop_after", "checkpoint_every", "tensorboard")


@cache
def fingerprint() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in NUMERICAL_CODE for path in PACKAGE.glob(pattern)):
        digest.update(f"{path.relative_to(PACKAGE).as_posix()}\n{path.read_text('utf-8')}".encode())
    return digest.hexdigest()[:16]


def backend_of(axis: str, name: str, device: Device, requested: str) -> str:
    if axis == "linear" and name in RECIPES:
        return "emulated" if requested == "emulated" or device.why_not_recipe(RECIPES[name]) else "native"
    if axis == "attention" and name in ATTENTIONS and ATTENTIONS[name].capabilities is not None:
        return "emulated" if requested == "emulated" or device.why_not_attention(ATTENTIONS[name]) else "native"
    return "native"


def conditions(contract: Contract, axis: str, names: Sequence[str], engine: Mapping[str, str]) -> dict[str, Any]:
    device, control = contract.device, contract.control
    found = {
        "body": contract.body,
        "size": contract.size,
        **contract.model.model_dump(mode="json"),
        **contract.precision.model_dump(mode="json"),
        "rules": [list(rule) for rule in contract.precision.rules.items()],  # as a list, since their order matters
        **contract.optimizer.model_dump(mode="json"),
        **contract.schedule.model_dump(mode="json", exclude={"seed", "steps"}),
        **contract.validity.model_dump(mode="json"),
        **control.model_dump(mode="json", include={"compile", "recompute", "deterministic"}),
        "device": device.model,
        # Timings of an emulated format must never govern a native one.
        **{f"backend of {name}": backend_of(axis, name, device, control.backend) for name in names},
        "backend of the head": contract.sites[-1].backend if axis != "linear" else None,
        "attention backend": contract.attention_backend if axis != "attention" else None,
        **engine,
        "fingerprint": fingerprint(),
    }
    return {key: value for key, value in found.items() if key != axis and value is not None}


def what_changed(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Empty if the conditions still hold."""
    keys = (key for key in {**then, **now} if then.get(key) != now.get(key))
    return "; ".join(f"{key} was {then.get(key)} and is {now.get(key)}" for key in keys)


def ablate_command(request: Request, axis: str, names: Sequence[str]) -> str:
    """The command that measures these candidates under a request's conditions."""
    words = ["narrowcast", "ablate", *([str(request.config)] if request.config else [])]
    for key, value in request.flags.items():
        if key in ("body", "size", "ledger"):
            words += [f"--{key}", str(value)]
        elif key != axis and key not in _OF_ONE_RUN:
            entries = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
            words += [
                word for k, v in entries.items() for word in ("--set", f"{k}={json.dumps(v, ensure_ascii=False)}")
            ]
    return shlex.join([*words, "--axis", axis, "--candidates", ",".join(names)])
