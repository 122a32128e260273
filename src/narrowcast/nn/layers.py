"""What a user's layers become. Their classes change and their objects do not, so references and hooks still hold."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from narrowcast.backends import device as devices
from narrowcast.errors import InputError
from narrowcast.nn.binding import Binding
from narrowcast.nn.linear import linear
from narrowcast.nn.routing import through_experts
from narrowcast.shards import is_sharded
from narrowcast.sites import Choice


@dataclass(frozen=True)
class Origin:
    """What it takes to place a converted module again, or to give it back."""

    kind: type[nn.Module]
    transposed: bool
    choices: Mapping[str, Choice]
    backend: str


class Narrow(nn.Module):
    """Its bindings, by the name of their weight, are no buffers, so that checkpoints load in either direction."""

    bindings: dict[str, Binding]
    origin: Origin

    def matrix(self, name: str) -> Tensor:
        """A weight as [out, in], or [experts, out, in]."""
        return getattr(self, name).mT if self.origin.transposed else getattr(self, name)

    def multiply(self, name: str, x: Tensor, bias: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
        weight = self.matrix(name)
        if weight.device != self.bindings[name].device:
            self._follow(name)
        if weight.requires_grad and self.bindings[name].stored is not None:
            raise InputError(
                f"{self.bindings[name].sites[0].name} is stored narrow only, and cannot learn. Undo first."
            )
        return linear(x, weight, bias, self.bindings[name], self.training, ends)

    def store_narrow(self, name: str) -> None:
        """The parameter keeps its shape over a single NaN, so that whoever reads it directly finds out."""
        self.bindings[name].store(self.matrix(name))
        parameter = getattr(self, name)
        parameter.data = parameter.new_full((), torch.nan).expand(parameter.shape)

    def store_wide(self, name: str) -> None:
        getattr(self, name).data, self.bindings[name].stored = self._stored_value(name), None

    def __setattr__(self, name: str, value: Any) -> None:
        """This is how FSDP puts a shard in a weight's place."""
        super().__setattr__(name, value)
        if is_sharded(value) and name in vars(self).get("bindings", ()):
            self.bindings[name].sharded = True
            self.bindings[name].forget_weight()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Its class may have been made on the spot, and then pickle cannot find it by name."""
        return _blank, (self.origin.kind, "weight" in self.bindings), self.__getstate__()

    def extra_repr(self) -> str:
        own = (f"recipe={b.recipe.name}, backend={b.backend.name}" for b in self.bindings.values())
        return ", ".join(filter(None, (super().extra_repr(), *own)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._changing(list(self.bindings)):
            return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        with self._changing([name for name in self.bindings if prefix + name in state_dict]):
            super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._narrow_only():
            destination[prefix + name] = self._stored_value(name).cpu()  # the device may lack room for all of them

    @contextmanager
    def _changing(self, names: list[str]) -> Iterator[None]:
        narrow_only = [name for name in self._narrow_only() if name in names]
        for name in narrow_only:
            self.store_wide(name)
        yield
        for name in names:
            self._follow(name)
        for name in narrow_only:
            self.store_narrow(name)

    def _narrow_only(self) -> list[str]:
        return [name for name, binding in self.bindings.items() if binding.stored is not None]

    def _stored_value(self, name: str) -> Tensor:
        stored = self.bindings[name].stored
        assert stored is not None
        value = stored.dequantize(getattr(self, name).dtype)
        return (value.mT if self.origin.transposed else value).contiguous()

    def _follow(self, name: str) -> None:
        """The weight has moved or changed: choose the backend for where it is now, and drop any cast of it."""
        weight, binding = self.matrix(name), self.bindings[name]
        device = devices.describe(weight.device)
        site = self.origin.choices[name].on(device, self.origin.backend, binding.sites[0].name, weight.numel())
        binding.place([site], weight, device)


class NarrowDense(Narrow):
    bias: Tensor

    @property
    def binding(self) -> Binding:
        return self.bindings["weight"]

    def forward(self, input: Tensor) -> Tensor:
        return self.multiply("weight", input, self.bias)


class NarrowLinear(NarrowDense, nn.Linear):  # type: ignore[misc]
    pass


class NarrowExperts(Narrow):
    """transformers' fused experts, such as Mixtral's and Qwen3-MoE's."""

    _apply_gate: Callable[[Tensor], Tensor]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def run(seated: Tensor, ends: Tensor) -> Tensor:
            gated = self._apply_gate(self.multiply("gate_up_proj", seated, ends=ends))
            return self.multiply("down_proj", gated, ends=ends)

        experts = len(self.matrix("down_proj"))
        out, _ = through_experts(run, self.bindings.values(), hidden_states, top_k_index, top_k_weights, experts)
        return out.to(hidden_states.dtype)


@dataclass(frozen=True, eq=False)
class Member:
    """One weight of a converted module, as `Precision` sees it."""

    module: Narrow
    name: str
    bindings: dict[str, Binding]
    """The module's own, which outlive `release`."""

    @property
    def binding(self) -> Binding:
        return self.bindings[self.name]

    @property
    def weight(self) -> Tensor:
        return self.module.matrix(self.name)

    @property
    def parameter(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def widths(self) -> list[int]:
        return [self.weight.shape[-2]]

    def bind(self, binding: Binding) -> None:
        self.bindings[self.name] = binding


def adopt(module: nn.Module, origin: Origin, bindings: dict[str, Binding]) -> list[Member]:
    module.__class__ = _narrow_class(origin.kind, dense="weight" in bindings)  # type: ignore[arg-type]
    assert isinstance(module, Narrow)
    module.bindings, module.origin = bindings, origin
    return members_of(module)


def members_of(model: nn.Module) -> list[Member]:
    narrow = (module for module in model.modules() if isinstance(module, Narrow))
    return [Member(module, name, module.bindings) for module in narrow for name in module.bindings]


def release(module: Narrow) -> None:
    for name, binding in module.bindings.items():
        binding.forget_weight()
        if binding.stored is not None:
            module.store_wide(name)
    kind = module.origin.kind
    del module.bindings, module.origin
    module.__class__ = kind  # type: ignore[assignment]


def _blank(kind: Any, dense: bool) -> Narrow:
    return object.__new__(_narrow_class(kind, dense))


@cache
def _narrow_class(kind: type[nn.Module], dense: bool) -> type[Narrow]:
    """It keeps the name, by which transformers knows what not to split."""
    return (
        NarrowLinear if kind is nn.Linear else type(kind.__name__, (NarrowDense if dense else NarrowExperts, kind), {})
    )
