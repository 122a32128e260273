"""Saving a checkpoint: every rank writes its shard, and only then does rank 0 commit the manifest."""

from typing import Any

from narrowcast.optim.adamw import MOMENTS
from narrowcast.run.checkpoint import Checkpoint
from narrowcast.run.record import Record
from narrowcast.shards import share_of
from narrowcast.storage import seal
from narrowcast.train.state import TrainState
from narrowcast.train.weights import Part, weights_digest, write_tensors


def save(state: TrainState, checkpoint: Checkpoint, record: Record, manifest: dict[str, Any]) -> None:
    world, partial = state.world, checkpoint.partial

    def commit() -> None:
        write_tensors(partial.part("scales"), state.tensors("scales"))
        record.write(partial.folder)
        checkpoint.commit(manifest | {"weights": weights_digest(Part(partial, "model"))}, sealed)

    try:
        world.first(lambda: partial.folder.mkdir(parents=True))
        written = world.share(world.together(lambda: _write(state, partial)))
        sealed = {name: checksum for own in written for name, checksum in own.items()}
        world.first(commit)
    finally:
        if world.rank == 0:
            checkpoint.discard_partial()


def _write(state: TrainState, partial: Checkpoint) -> dict[str, Any]:
    """Ranks that hold the same rows take a share of them each."""
    world, slots, shards = state.world, state.model.slots(), state.spread.shards
    sealed = {}
    for part in ("model", *MOMENTS):
        tensors, first_rows = state.tensors(part), dict[str, int]()
        for name, x in list(tensors.items()) if world.size > 1 else ():
            slot = slots.get(name) or slots.get(name.removesuffix("_scale"))
            if slot is None or x.ndim == 0:  # every rank has all of it
                if world.rank:
                    del tensors[name]
                continue
            mine = share_of(range(len(x)), world.rank // shards, world.size // shards)
            tensors[name], first_rows[name] = x[mine.start : mine.stop], slot.held.start + mine.start
        path = partial.part(part, world.rank if world.size > 1 else None)
        write_tensors(path, tensors, first_rows if world.size > 1 else None)
        sealed[path.name] = seal(path)
    return sealed
