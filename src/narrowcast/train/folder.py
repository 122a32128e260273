"""A run's folder: contract.json, metrics.jsonl and checkpoints/step-NNNNNN/."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowcast.contract.contract import Contract
from narrowcast.errors import InputError
from narrowcast.storage import FORMAT, read_document, to_json, write_document


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def contract_file(self) -> Path:
        return self.path / "contract.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    def checkpoint_folder(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoint_steps(self) -> list[int]:
        """Oldest first."""
        numbers = (folder.name.removeprefix("step-") for folder in self.path.glob("checkpoints/step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def holds_a_run(self) -> bool:
        return self.contract_file.exists() or self.metrics_file.exists() or bool(self.checkpoint_steps())

    def check_unused(self) -> None:
        if self.holds_a_run():
            free = next(p for n in itertools.count(2) if not (p := Path(f"{self.path.resolve()}-{n}")).exists())
            raise InputError(f"{self.path} already holds a run. Choose another folder, such as --out {free}.")

    def create(self, contract: Contract, engine: dict[str, str]) -> None:
        self.check_unused()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stored = {"identity": contract.identity, "engine": engine, **contract.model_dump(mode="json")}
            write_document(self.contract_file, stored)
        except OSError as error:
            raise InputError(f"Cannot write a run to {self.path}: {error.strerror}. Choose another --out.") from None

    def read_contract(self) -> Contract:
        if not self.contract_file.is_file():
            raise InputError(f"{self.path} is not a run: it has no contract.json. Give the folder that train wrote.")
        stored = read_document(self.contract_file)
        return Contract.model_validate({key: stored[key] for key in Contract.model_fields if key in stored})

    def append_metrics(self, fields: dict[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(to_json({"format": FORMAT} | fields) + "\n")


def fresh_folder(body: str) -> RunFolder:
    """A folder under runs/ that nobody has used."""
    stem = f"{''.join(c if c.isalnum() else '_' for c in body)}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return RunFolder(next(path for name in names if not (path := Path("runs", name)).exists()))
