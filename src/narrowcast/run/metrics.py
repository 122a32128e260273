"""metrics.jsonl: a line for each step."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowcast.storage import FORMAT, seal, to_json, write_whole


@dataclass(frozen=True)
class Metrics:
    path: Path

    def append(self, fields: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(to_json({"format": FORMAT} | fields) + "\n")

    def seal(self) -> dict[str, Any]:
        """Make the lines so far durable, and return what a manifest needs to vouch for them."""
        return seal(self.path)

    def starts_as_sealed(self, entry: dict[str, Any]) -> bool:
        digest, left = hashlib.sha256(), entry["bytes"]
        for line in self._raw_lines():
            if left > 0:
                digest.update(line)
                left -= len(line)
        return digest.hexdigest() == entry["sha256"]

    def steps(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The lines that can be read. A kill may have cut the last one short."""
        for line in self._raw_lines():
            try:
                fields = json.loads(line.decode())
                yield int(fields["step"]), fields
            except (ValueError, LookupError, TypeError):
                continue

    def rewind(self, step: int) -> None:
        """Drop what came after `step`: it is about to happen again."""
        write_whole(self.path, (to_json(fields) + "\n" for number, fields in self.steps() if number <= step))

    def _raw_lines(self) -> Iterator[bytes]:
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from file
