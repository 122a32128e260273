"""Counting what a piece of work would ask of a GPU, by running it on the meta device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from narrowcast.backends.cuda.launch import Launch, recorded_launches

aten = torch.ops.aten
_MATMULS = (aten.mm, aten._scaled_mm)
_NO_KERNEL = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
)


@dataclass(frozen=True)
class Kernel:
    name: str
    bytes: int
    """Of its tensors, each read or written once. What it reads again is taken to be in the cache."""
    flops: float = 0
    bits: int = 16


@dataclass
class Traffic:
    kernels: list[Kernel] = field(default_factory=list)
    host_syncs: int = 0


def count(work: Callable[[], object]) -> Traffic:
    traffic = Traffic()
    with recorded_launches() as launches, _AsOnGpu(), _Operators(traffic):
        work()
    traffic.kernels += map(_of_triton, launches)
    return traffic


def _bytes(*values: Any) -> int:
    """A broadcast axis is read once."""
    tensors = {id(x): x for x in tree_leaves(values) if isinstance(x, Tensor)}.values()
    return sum(
        x.element_size() * torch.Size(n for n, step in zip(x.shape, x.stride(), strict=True) if step).numel()
        for x in tensors
    )


def _of_triton(launch: Launch) -> Kernel:
    name, arguments = launch.kernel.__name__.removesuffix("_kernel"), launch.arguments
    if name == "amax" and arguments[1] is not None:  # once there is a history, it returns without reading
        return Kernel(name, 0)
    if name == "block_cast" and launch.options["MEASURE"]:
        return Kernel(name, _bytes(arguments[0]))
    if name == "grouped":  # a ragged contraction meets each token once, and so does each row of a stack's input
        a, b = arguments[:2]
        return Kernel(name, _bytes(arguments), 2 * a.numel() * b.shape[-2], 8 * a.element_size())
    return Kernel(name, _bytes(arguments))


class _AsOnGpu(TorchFunctionMode):
    """On the meta device PyTorch spells attention out, where a GPU has a fused kernel."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            return aten._scaled_dot_product_flash_attention(*args[:3], 0.0, True)[0]
        return function(*args, **kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, traffic: Traffic) -> None:
        super().__init__()
        self._traffic = traffic

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a subclass, such as torchao's, comes back here as plain operations
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            self._traffic.host_syncs += 1
            return 1
        out, operator = function(*args, **kwargs or {}), function.overloadpacket
        on_device = any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves(out))
        if on_device and not function.is_view and operator not in _NO_KERNEL:
            flops = 2 * args[0].numel() * args[1].shape[-1] if operator in _MATMULS else 0
            bits = 8 * args[0].element_size() if flops else 16
            self._traffic.kernels.append(Kernel(operator.__name__, _bytes(args, kwargs) + _bytes(out), flops, bits))
        return out
