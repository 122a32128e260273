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
from narrowcast.measure.bench.traffic import Traffic, count
from narrowcast.measure.synthetic import synthetic_contract
from narrowcast.models.decoder import Decoder
from narrowcast.models.projections import SiteGroup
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
    "What casts add is beyond a pass with none, so it is net of what fusing them saves. Compiling would remove most of "
    "what torchao's add."
)


@dataclass(frozen=True)
class Count:
    launches: int
    bytes: int
    cast_bytes: int
    """What it moves outside its matmuls, beyond a pass with no casts: net of what fusing them saves."""
    host_syncs: int
    saved_bytes: int
    """What the forward pass keeps for backward, but for weights and their cached casts."""
    seconds: float

    def cells(self) -> list[object]:
        moved, casts, saved = (f"{n / 1e6:,.0f}" for n in (self.bytes, self.cast_bytes, self.saved_bytes))
        return [self.launches, moved, casts, self.host_syncs, saved, f"{1e3 * self.seconds:.2f}"]


@dataclass(frozen=True)
class Estimates:
    bodies: dict[str, dict[str, Count]]

    def as_json(self) -> dict[str, Any]:
        """`estimates` are those of the first body."""
        bodies = asdict(self)["bodies"]
        return {"ok": True, "note": CAVEAT, "estimates": next(iter(bodies.values())), "bodies": bodies}

    def as_text(self) -> str:
        header = ["body", "candidate", "launches", "MB moved", "added by casts", "host syncs", "MB saved", "ms"]
        rows = ([body, name, *c.cells()] for body, counts in self.bodies.items() for name, c in counts.items())
        return f"{table(header, rows)}\n\n{CAVEAT}"


def estimate(bodies: Sequence[str], size: str) -> Estimates:
    if find_spec("triton") is None:
        raise InputError("Counting the GPU's kernels needs Triton, which is not installed. Run: pip install triton")
    found: dict[str, dict[str, Count]] = {}
    for body in bodies:
        common = {"body": body, "size": size, "layers": 1, "compile": False, "attention": "flash"}
        contracts = {name: synthetic_contract(common | settings, DEVICE) for name, settings in CANDIDATES.items()}
        if not peer.installed() or contracts[peer.NAME].model.experts:
            del contracts[peer.NAME]
        passes = {name: _run_block(contract, name == peer.NAME) for name, contract in contracts.items()}
        # BF16's only casts are of the weights and their gradients.
        uncast = sum(k.bytes for k in passes["bf16"][0].kernels if not k.flops and k.name != "_to_copy")
        found[body] = {name: _summed(contracts[name], *passes[name], uncast) for name in passes}
    return Estimates(found)


def _run_block(contract: Contract, by_the_peer: bool) -> tuple[Traffic, int]:
    """Its traffic, and the bytes that it saves."""
    model, shape, schedule = Decoder(contract), contract.model, contract.schedule
    if by_the_peer:
        peer.adopt(model, DEVICE)
    x = torch.empty(schedule.microbatch, schedule.sequence, shape.width, dtype=model.dtype, device="meta")
    block, saved = model.blocks[0], list[Tensor]()
    groups = [module for module in block.modules() if isinstance(module, SiteGroup)]

    def keep(tensor: Tensor) -> Tensor:
        saved.extend(getattr(tensor, name) for name in ("_data", "_scale") if hasattr(tensor, name))
        saved.extend([] if hasattr(tensor, "_data") else [tensor])
        return tensor

    def both_passes() -> None:
        for group in groups:
            group.binding.recast_weight(group.weight)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            out, _ = block(x.requires_grad_(), model.rotary)
        torch.autograd.grad(out, [x, *block.parameters()], torch.empty_like(out))

    traffic = count(both_passes)
    weights = [*model.parameters(), model.rotary, *(x for group in groups for x in group.binding.cached)]
    kept = {x.untyped_storage() for x in saved} - {x.untyped_storage() for x in weights}
    return traffic, sum(storage.nbytes() for storage in kept)


def _summed(contract: Contract, traffic: Traffic, saved_bytes: int, uncast_bytes: int) -> Count:
    shape, schedule = contract.model, contract.schedule
    tokens = schedule.microbatch * schedule.sequence
    seconds = tokens * roofline.attention_seconds(GPU, shape.heads * shape.head_dim, schedule.sequence)
    for kernel in traffic.kernels:
        arithmetic = kernel.flops / (GPU.peak(kernel.bits) * GPU.reached[kernel.bits <= 8])
        seconds += max(arithmetic, kernel.bytes / roofline.bandwidth(GPU)) + roofline.LAUNCH_SECONDS
    return Count(
        launches=len(traffic.kernels),
        bytes=sum(kernel.bytes for kernel in traffic.kernels),
        cast_bytes=sum(kernel.bytes for kernel in traffic.kernels if not kernel.flops) - uncast_bytes,
        host_syncs=traffic.host_syncs,
        saved_bytes=saved_bytes,
        seconds=seconds,
    )
