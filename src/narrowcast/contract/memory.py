"""An estimate of the memory that training needs. It errs low, so that no run that would fit is refused."""

from dataclasses import dataclass

from narrowcast.contract.contract import Contract
from narrowcast.contract.layout import parameter_count
from narrowcast.errors import InputError
from narrowcast.recipes import recipe_named

STATE_BYTES = 16
"""For each weight, in FP32: itself, its gradient and two moments."""


@dataclass(frozen=True)
class Memory:
    state: int
    cached_weights: int
    activations: int

    @property
    def total(self) -> int:
        return self.state + self.cached_weights + self.activations


def estimate_memory(contract: Contract) -> Memory:
    model, schedule = contract.model, contract.schedule
    stream = 2 if contract.narrow_stream else 4
    copies = model.top_k if model.experts else 1
    queries, keys, mlp = model.heads * model.head_dim, model.kv_heads * model.head_dim, copies * model.mlp
    # What a block keeps for backward, for each token: its linears' inputs, and the rest in the stream's dtype.
    saved_input = recipe_named(contract.precision.linear).input.columns.element.bits // 8
    block = saved_input * ((1 + copies) * model.width + queries + mlp)
    block += stream * (2 * model.width + 2 * queries + 2 * keys + 2 * mlp)
    per_token = block + model.layers * stream * model.width if contract.control.recompute else model.layers * block

    def cached_bytes(recipe: str, backend: str) -> int:
        """A native FP8 weight has both orientations, and an FP32 one needs no copy."""
        return 0 if recipe == "fp32" else 1 if recipe_named(recipe).narrow and backend == "emulated" else 2

    cached = sum(site.parameters * cached_bytes(site.recipe, site.backend) for site in contract.sites)
    return Memory(
        state=STATE_BYTES * parameter_count(model),
        cached_weights=cached * contract.precision.cache_weights,
        activations=per_token * schedule.microbatch * schedule.sequence,
    )


def available_memory(contract: Contract) -> float:
    limit = contract.control.memory_gb
    return contract.device.memory if limit is None else limit * 1e9


def check_fits(contract: Contract) -> None:
    memory, available = estimate_memory(contract), available_memory(contract)
    if not available or memory.total <= available:
        return
    if memory.state > available:
        fix = "Use a smaller model: --size tiny, or fewer layers or less width"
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
