"""`bench --estimate`: one block's forward and backward pass on an H100, counted and not timed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from narrowcast import roofline
from narrowcast.contract.contract import Contract
from narrowcast.contract.settings import Values
from narrowcast.errors import InputError
from narrowcast.gpus import GPUS
from narrowcast.hardware import TARGETS
from narrowcast.measure.bench import peer
from narrowcast.measure.synthetic import synthetic_contract
from narrowcast.models.decoder import Decoder
from narrowcast.tables import table

GPU, DEVICE = GPUS["h100"], TARGETS["sm_90"].device
CANDIDATES: dict[str, Values] = {
    "bf16": {"linear": "bf16"},
    "fp8": {"linear": "fp8"},
    "fp8_delayed": {"linear": "fp8_delayed"},
    "fp8_delayed+activations": {"linear": "fp8_delayed", "activations": "fp8"},
    peer.NAME: {"linear": "bf16"},
}
CAVEAT = (
    "An ESTIMATE for the H100, counted from the operations of an uncompiled pass with flash attention, and not timed. "
    "Our weights' casts are cached, as in train, and torchao's are not."
)


@dataclass(frozen=True)
class Count:
    launches: int
    bytes: int
    host_syncs: int
    saved_bytes: int
    """What the forward pass keeps for backward, but for weights and their cached casts."""
    seconds: float


@dataclass(frozen=True)
class Estimates:
    bodies: dict[str, dict[str, Count]]

    def as_json(self) -> dict[str, Any]:
        """`estimates` are those of the first body."""
        bodies = asdict(self)["bodies"]
        return {"ok": True, "note": CAVEAT, "estimates": next(iter(bodies.values())), "bodies": bodies}

    def as_text(self) -> str:
        rows = (
            [
                body,
                name,
                c.launches,
                f"{c.bytes / 1e6:,.0f}",
                c.host_syncs,
                f"{c.saved_bytes / 1e6:,.0f}",
                f"{1e3 * c.seconds:.2f}",
            ]
            for body, counts in self.bodies.items()
            for name, c in counts.items()
        )
        return (
            f"{table(['body', 'candidate', 'launches', 'MB moved', 'host syncs', 'MB saved', 'ms'], rows)}\n\n{CAVEAT}"
        )


def estimate(bodies: Sequence[str], size: str) -> Estimates:
    if find_spec("triton") is None:
        raise InputError("Counting the GPU's kernels needs Triton, which is not installed. Run: pip install triton")
    found: dict[str, dict[str, Count]] = {}
    for body in bodies:
        common = {"body": body, "size": size, "layers": 1, "compile": False, "attention": "flash"}
        contracts = {name: synthetic_contract(common | settings, DEVICE) for name, settings in CANDIDATES.items()}
        if not peer.installed() or contracts[peer.NAME].model.experts:
            del contracts[peer.NAME]
        found[body] = {name: _count_block(contract, name == peer.NAME) for name, contract in contracts.items()}
    return Estimates(found)


def _count_block(contract: Contract, by_the_peer: bool) -> Count:
    from narrowcast.measure.bench.traffic import count  # which imports Triton

    model, shape, schedule = Decoder(contract), contract.model, contract.schedule
    held = [*model.parameters(), model.rotary, *(x for layer in model.precision.layers for x in layer.binding.cached)]
    if by_the_peer:
        peer.adopt(model, DEVICE)
    x = torch.empty(schedule.microbatch, schedule.sequence, shape.width, dtype=model.dtype, device="meta")
    block, saved = model.blocks[0], list[Tensor]()

    def keep(tensor: Tensor) -> Tensor:
        saved.extend(getattr(tensor, name) for name in ("_data", "_scale") if hasattr(tensor, name))
        saved.extend([] if hasattr(tensor, "_data") else [tensor])
        return tensor

    def both_passes() -> None:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            out, _ = block(x.requires_grad_(), model.rotary)
        torch.autograd.grad(out, [x, *block.parameters()], torch.empty_like(out))

    traffic, weights = count(both_passes), {tensor.untyped_storage() for tensor in held}
    tokens = schedule.microbatch * schedule.sequence
    seconds = tokens * roofline.attention_seconds(GPU, shape.heads * shape.head_dim, schedule.sequence)
    for kernel in traffic.kernels:
        arithmetic = kernel.flops / (GPU.peak(kernel.bits) * GPU.reached[kernel.bits <= 8])
        seconds += max(arithmetic, kernel.bytes / roofline.bandwidth(GPU)) + roofline.LAUNCH_SECONDS
    return Count(
        launches=len(traffic.kernels),
        bytes=sum(kernel.bytes for kernel in traffic.kernels),
        host_syncs=traffic.host_syncs,
        saved_bytes=sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in saved} - weights),
        seconds=seconds,
    )
