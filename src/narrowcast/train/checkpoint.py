"""A checkpoint: safetensors files, then a manifest with their checksums. Its folder gets its name last."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from narrowcast.errors import CheckError
from narrowcast.storage import file_digest, read_document, sync, write_document
from narrowcast.train.state import PARTS, TrainState

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @property
    def manifest(self) -> dict[str, Any]:
        return read_document(self.folder / MANIFEST)

    def read(self, part: str) -> dict[str, Tensor]:
        """One of PARTS, once its file has matched the manifest."""
        path = self.folder / f"{part}.safetensors"
        if not path.is_file() or file_digest(path) != self.manifest["files"][path.name]["sha256"]:
            raise CheckError(f"{path} is damaged: it does not match the checksum in its manifest.")
        return load_file(path)


def save(state: TrainState, folder: Path) -> Checkpoint:
    partial = folder.with_name(f".{folder.name}.partial")
    partial.mkdir(parents=True)
    try:
        files = dict(_write(state.tensors(part), partial / f"{part}.safetensors") for part in PARTS)
        manifest = {"identity": state.contract.identity, "progress": asdict(state.progress), "files": files}
        write_document(partial / MANIFEST, manifest)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    sync(folder.parent)
    return Checkpoint(folder)


def _write(tensors: dict[str, Tensor], path: Path) -> tuple[str, dict[str, Any]]:
    copies = {name: x.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in tensors.items()}
    save_file(copies, path, metadata={"format": "pt"})
    sync(path)
    return path.name, {"bytes": path.stat().st_size, "sha256": file_digest(path)}
