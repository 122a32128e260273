"""The matmul weights of a body, named as in Qwen3, without building it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from narrowcast.contract.settings import Shape


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    """[out, in], or [experts, out, in]."""
    role: Literal["linear", "router", "head"] = "linear"

    @property
    def block(self) -> int | None:
        return None if self.role == "head" else int(self.name.split(".")[2])

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)


def matmul_weights(model: Shape) -> Iterator[Weight]:
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    stack, mlp = ((model.experts,), "mlp.experts") if model.experts else ((), "mlp")
    for index in range(model.layers):
        block = f"model.layers.{index}"
        yield Weight(f"{block}.self_attn.q_proj", (queries, model.width))
        yield Weight(f"{block}.self_attn.k_proj", (keys, model.width))
        yield Weight(f"{block}.self_attn.v_proj", (keys, model.width))
        yield Weight(f"{block}.self_attn.o_proj", (model.width, queries))
        if model.experts:
            yield Weight(f"{block}.mlp.gate", (model.experts, model.width), "router")
        yield Weight(f"{block}.{mlp}.gate_proj", (*stack, model.mlp, model.width))
        yield Weight(f"{block}.{mlp}.up_proj", (*stack, model.mlp, model.width))
        yield Weight(f"{block}.{mlp}.down_proj", (*stack, model.width, model.mlp))
    yield Weight("lm_head", (model.vocab, model.width), "head")


def parameter_count(model: Shape) -> int:
    norms = model.layers * 2 * (model.width + model.head_dim) + model.width
    embedding = 0 if model.tied else model.vocab * model.width
    return sum(weight.parameters for weight in matmul_weights(model)) + norms + embedding


def flops_per_token(model: Shape, sequence: int) -> float:
    """Forward and backward, as the model needs them: the chosen experts only, causal attention, no recomputation."""
    active = sum(
        w.parameters * (model.top_k / model.experts if len(w.shape) == 3 else 1) for w in matmul_weights(model)
    )
    return 6 * (active + model.layers * model.heads * model.head_dim * sequence)
