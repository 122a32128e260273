"""Before the first step, the ranks make sure that they are about to do the same thing."""

from typing import Any

from narrowcast.contract.contract import Contract
from narrowcast.errors import CheckError
from narrowcast.evidence.conditions import fingerprint
from narrowcast.ranks.world import World
from narrowcast.run.checkpoint import Checkpoint
from narrowcast.storage import digest
from narrowcast.train.process import engine

_IN_STEP = {"strategy", "replicas", "recompute", "validate_every", "health_every", "checkpoint_every", "stop_after"}
"""Run control that decides which collectives there are."""


def check_agreement(world: World, contract: Contract, checkpoint: Checkpoint | None) -> None:
    first, *others = world.share(world.together(lambda: _fields(contract, checkpoint)))
    for rank, theirs in enumerate(others, 1):
        # The identity differs whenever another field does, so it is named only by itself.
        fields = [field for field in first if first[field] != theirs[field]]
        named = [field for field in fields if field != "contract"] or fields
        if lines := [f"{field}: {_difference(first[field], theirs[field])}" for field in named]:
            raise CheckError("\n  ".join([f"Rank {rank} differs from rank 0, so no step was taken.", *lines]))


def _fields(contract: Contract, checkpoint: Checkpoint | None) -> dict[str, dict[str, Any]]:
    terms, versions = contract.terms, {name: number for name, number in engine().items() if name != "threads"}
    schedule = contract.schedule.model_dump(mode="json")
    return {
        "attention backend": {"attention": f"{contract.precision.attention} ({contract.attention_backend})"},
        "precision sites": {name: f"{site.recipe} ({site.backend})" for name, site in contract.staged_sites.items()},
        "optimizer": terms["optimizer"],
        "accumulation schedule": {key: schedule[key] for key in ("accumulation", "microbatch", "steps")},
        "data partition": terms["content"] | terms["holdout"] | {key: schedule[key] for key in ("seed", "sequence")},
        "checkpoint": {"manifest": checkpoint and digest(checkpoint.manifest)},
        "engine revision": versions | {"fingerprint": fingerprint()},
        "run control": contract.control.model_dump(include=_IN_STEP) | contract.validity.model_dump(),
        "contract": {"identity": contract.identity},
    }


def _difference(first: dict[str, Any], theirs: dict[str, Any]) -> str:
    key = next(key for key in first | theirs if first.get(key) != theirs.get(key))
    return f"its {key} is {str(theirs.get(key))[:32]}, and rank 0's is {str(first.get(key))[:32]}"
