"""An estimate of the memory that training needs. It errs low, so that no run that would fit is refused."""

from dataclasses import dataclass
from functools import cache

from narrowcast.contract.contract import Contract
from narrowcast.contract.layout import parameter_count
from narrowcast.errors import InputError
from narrowcast.recipes import STASH_CAST

BYTES = {"fp32": 4, "bf16": 2, "fp8": 1}


@dataclass(frozen=True)
class Memory:
    state: int
    cached_weights: int
    activations: int
    gradients: int
    """The part of `state` that is freed after each step."""

    @property
    def transient(self) -> int:
        """What a step takes and gives back."""
        return self.gradients + self.activations

    @property
    def total(self) -> int:
        return self.state + self.cached_weights + self.activations


def estimate_memory(contract: Contract) -> Memory:
    model, schedule = contract.model, contract.schedule
    stream = 2 if contract.narrow_stream else 4
    copies = model.top_k if model.experts else 1
    queries, keys, mlp = model.heads * model.head_dim, model.kv_heads * model.head_dim, copies * model.mlp
    # What a block keeps for backward, for each token: its linears' inputs, and the rest in the stream's dtype.
    precision, adam = contract.precision, contract.optimizer
    saved_input = precision.recipe(precision.linear).input.columns.bytes
    stashed = stream if precision.activations == "wide" else STASH_CAST.bytes
    block = saved_input * ((1 + copies) * model.width + queries + mlp)
    block += stashed * (2 * model.width + 2 * mlp) + stream * (2 * queries + 2 * keys)
    per_token = block + model.layers * stream * model.width if contract.control.recompute else model.layers * block

    @cache
    def cached_bytes(name: str, backend: str) -> float:
        """Both orientations, unless one is a view of the other, or of the weight itself."""
        weight = precision.recipe(name).weight
        casts = [cast for cast in (weight.rows, weight.columns) if cast.element.name != adam.weights]
        shared = weight.rows == weight.columns and not weight.rows.blocked
        shared &= backend == "emulated" or not weight.rows.element.narrow
        return sum(cast.bytes for cast in casts[: 1 if shared else 2])

    cached = sum(site.parameters * cached_bytes(site.recipe, site.backend) for site in contract.sites)
    sharding = contract.ranks > 1 and contract.control.strategy == "fsdp"
    shards = contract.ranks // contract.control.replicas if sharding else 1
    return Memory(
        state=2 * (BYTES[adam.weights] + BYTES[adam.moments]) * parameter_count(model) // shards,
        gradients=BYTES[adam.weights] * parameter_count(model) // shards,
        cached_weights=int(cached * (precision.cache_weights and not sharding)),
        activations=int(per_token * schedule.microbatch * schedule.sequence),
    )


def available_memory(contract: Contract) -> float:
    limit = contract.control.memory_gb
    return contract.device.memory if limit is None else limit * 1e9


def check_fits(contract: Contract) -> None:
    memory, available = estimate_memory(contract), available_memory(contract)
    if not available or memory.total <= available:
        return
    if memory.state > available:
        fix = "Use a smaller model, such as --size tiny, or narrow the state with --moments fp8 --set weights=bf16"
    elif memory.state + memory.cached_weights > available:
        fix = "Use --set cache_weights=false, or a smaller model"
    else:
        recompute = "" if contract.control.recompute else ", or add --recompute"
        fix = f"Lower --microbatch (raise --accumulation to keep the batch) or --sequence{recompute}"
    raise InputError(
        f"This run needs at least {memory.total / 1e9:,.1f} GB of memory, by estimate: {memory.state / 1e9:,.1f} for "
        f"weights, gradients and moments, {memory.cached_weights / 1e9:,.1f} for cached weights and "
        f"{memory.activations / 1e9:,.1f} for activations. {contract.device.name} has {available / 1e9:,.1f} GB. {fix}."
    )
