"""A checkpoint's folder: its files, then a manifest with their checksums. The folder gets its name last."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowcast.errors import CheckError
from narrowcast.storage import file_digest, read_document, sync, write_document

MANIFEST = "manifest.json"
PREFIX = "step-"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @property
    def step(self) -> int:
        return int(self.folder.name.removeprefix(PREFIX))

    @property
    def manifest(self) -> dict[str, Any]:
        return read_document(self.folder / MANIFEST)

    def part(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def fault(self, identity: str) -> str | None:
        """What is wrong with it, as a checkpoint of the run with this identity; None if nothing."""
        try:
            manifest = self.manifest
            if (manifest["identity"], manifest["progress"]["step"]) != (identity, self.step):
                raise CheckError(f"{self.folder} belongs to another contract or step.")
            for name, promised in manifest["files"].items():
                path = self.folder / name
                if (size := path.stat().st_size) != promised["bytes"]:
                    how = "truncated" if size < promised["bytes"] else "damaged"
                    raise CheckError(f"{path} is {how}: it has {size:,} bytes, and should have {promised['bytes']:,}.")
                if file_digest(path) != promised["sha256"]:
                    raise CheckError(f"{path} is damaged: it does not match the checksum in its manifest.")
        except CheckError as error:
            return str(error)
        except OSError as error:
            return f"Cannot read {error.filename}: {error.strerror}."
        return None

    @contextmanager
    def writing(self, manifest: dict[str, Any]) -> Iterator["Checkpoint"]:
        """A hidden folder to fill. It becomes this checkpoint once all of it is on the disk, or else vanishes."""
        partial = Checkpoint(self.folder.with_name(f".{self.folder.name}.partial"))
        try:
            partial.folder.mkdir(parents=True)
            yield partial
            files = {}
            for path in sorted(partial.folder.iterdir()):
                sync(path)
                files[path.name] = {"bytes": path.stat().st_size, "sha256": file_digest(path)}
            write_document(partial.folder / MANIFEST, manifest | {"files": files})
            partial.folder.rename(self.folder)
        finally:
            shutil.rmtree(partial.folder, ignore_errors=True)
        sync(self.folder.parent)
        sync(self.folder.parent.parent)

    def delete(self) -> None:
        """It loses its name first, so that no half of one is ever taken for a checkpoint."""
        shutil.rmtree(self.folder.rename(self.folder.with_name(f".{self.folder.name}.partial")))
