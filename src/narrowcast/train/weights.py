"""A state's tensors to and from a checkpoint's safetensors files, whole or in shards."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from narrowcast.run.checkpoint import Checkpoint

_FIRST_ROWS = "first_rows"
"""A shard's metadata: for each tensor, where along its first axis this piece begins."""


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """The identity of a set of weights, wherever they are kept."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], first_rows: Mapping[str, int] | None = None) -> None:
    copies = {name: x.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in tensors.items()}
    # One key, since safetensors writes several in no fixed order.
    save_file(copies, path, metadata={"format": "pt"} if first_rows is None else {_FIRST_ROWS: json.dumps(first_rows)})


class Part(Mapping[str, Tensor]):
    """One part of a checkpoint, read as it is asked for, however many ranks wrote it."""

    def __init__(self, checkpoint: Checkpoint, part: str) -> None:
        self._pieces: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        for path in checkpoint.files_of(part):
            file = safe_open(path, "pt")
            first_rows = json.loads((file.metadata() or {}).get(_FIRST_ROWS, "{}"))
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                self._pieces[name].append((first_rows.get(name, 0), file))
        self._pieces = {name: sorted(pieces, key=lambda piece: piece[0]) for name, pieces in self._pieces.items()}

    def __getitem__(self, name: str) -> Tensor:
        pieces = [file.get_tensor(name) for _, file in self._pieces[name]]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def rows(self, name: str, wanted: range) -> Tensor:
        """The files are mapped, so only these rows are read."""
        whole = ((first, file.get_tensor(name)) for first, file in self._pieces[name])
        return torch.cat([x[max(wanted.start - first, 0) : max(wanted.stop - first, 0)] for first, x in whole])
