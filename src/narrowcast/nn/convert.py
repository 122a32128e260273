"""`convert`: make a model's linear layers run under a recipe, in place."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from narrowcast.backends import device as devices
from narrowcast.errors import InputError, one_of
from narrowcast.hardware import BACKENDS
from narrowcast.nn.binding import Binding
from narrowcast.nn.linear import linear
from narrowcast.nn.precision import Precision
from narrowcast.nn.survey import Found, block_lists, place_among, survey
from narrowcast.quant.rounding import DTYPE_NAMES
from narrowcast.recipes import Recipe, recipe_named
from narrowcast.sites import Choice, Site, check_some_remain, first_match, idle_rules

PASSES_WITHOUT_COMMIT = 256
"""More backward passes than this in one step suggest that nobody is calling `commit`."""


def convert(
    model: nn.Module,
    recipe: str | Recipe,
    *,
    optimizer: Optimizer | None = None,
    rules: Mapping[str, str | Recipe] | None = None,
    backend: str = "auto",
    cache_weights: bool = False,
    seed: int | None = None,
) -> Precision:
    """Run `model`'s linear layers under `recipe`. Its parameters, hooks and `state_dict()` keys stay as they were.

    Args:
        optimizer: Each of its steps ends with `Precision.commit`.
        rules: Globs over site names, each with a recipe. The first that matches wins, over every default.
        backend: `native`, `emulated`, or `auto` for native where the device has the format.
        cache_weights: Cast each weight once a step instead of once a microbatch, for 2 bytes a weight.
        seed: For stochastic rounding. Default: the seed that torch was given.
    """
    rules = {} if rules is None else rules
    _check_arguments(model, optimizer, rules, backend, seed)
    default, ruled = recipe_named(recipe), {pattern: recipe_named(name) for pattern, name in rules.items()}
    if len({r.name for r in (default, *ruled.values())}) < len({default, *ruled.values()}):
        raise InputError("Two different recipes have the same name. Give each its own.")
    found, blocks = list(survey(model)), block_lists(model)

    # Everything that can be refused comes first, so a refusal leaves the model as it was.
    plans: dict[str, tuple[Choice, Binding]] = {}
    for item in found:
        usual = None if item.reason else Choice.by_default(default, *place_among(blocks, item.name))
        if item.layer is not None and (choice := first_match(item.name, ruled) or usual):
            device = devices.describe(item.weight.device)
            site = choice.on(device, backend, item.name, item.weight.numel())
            plans[item.name] = choice, Binding([site], choice.recipe, item.weight, device, cache_weights)
    if not plans:
        example = f" {found[0].name}: {found[0].reason}." if found else ""
        raise InputError(f"{type(model).__name__} has no nn.Linear that can be converted.{example}")
    check_some_remain(default, [choice for choice, _ in plans.values()])

    notes = idle_rules([item.name for item in found], rules)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    members = [_adopt(i.layer, *plans[i.name], backend) if i.layer and i.name in plans else _left(i) for i in found]
    layers = [member for member in members if isinstance(member, NarrowLinear)]
    if (default.wide_first or default.wide_last) and not blocks:
        notes.append(f"The model has no list of transformer blocks, so {default.name} keeps none of them in BF16.")
    if any(choice.recipe.scales_loss for choice, _ in plans.values()):
        notes.append("FP16 gradients need dynamic loss scaling: step through a torch.amp.GradScaler.")
    precision = Precision(members, notes, (torch.initial_seed() if seed is None else seed) % 2**63)
    _close_fast_paths(model)
    if optimizer is not None:
        optimizer.register_step_post_hook(lambda *_: precision.commit())
    if cache_weights:
        _watch_optimizers(layers, optimizer)
    _watch_commits(precision, layers)
    return precision


class NarrowLinear(nn.Linear):
    """What an nn.Linear becomes. Its scale state is no buffer, so that checkpoints load in either direction."""

    binding: Binding
    choice: Choice
    requested_backend: str

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.device != self.binding.device:
            self._follow_weight()
        return linear(input, self.weight, self.bias, self.binding, self.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.binding.recipe.name}, backend={self.binding.backend.name}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._follow_weight()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._follow_weight()

    def _follow_weight(self) -> None:
        """The weight has moved or changed: choose the backend for where it is now, and drop any cast of it."""
        device = devices.describe(self.weight.device)
        site = self.choice.on(device, self.requested_backend, self.binding.sites[0].name, self.weight.numel())
        self.binding.place([site], self.weight, device)


def _check_arguments(model: object, optimizer: object, rules: object, backend: str, seed: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"convert takes a torch.nn.Module, not {type(model).__name__}.")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer should be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    if not isinstance(rules, Mapping) or not all(isinstance(pattern, str) for pattern in rules):
        raise InputError("rules should map globs to recipes, as in {'*.down_proj': 'bf16'}.")
    if any(isinstance(module, NarrowLinear) for module in model.modules()):
        raise InputError("This model is converted already. Use rules to give its layers different recipes in one call.")
    if seed is not None and not isinstance(seed, int):
        raise InputError(f"seed should be an integer, not {seed!r}.")
    one_of("backend", backend, BACKENDS)


def _adopt(layer: nn.Linear, choice: Choice, binding: Binding, backend: str) -> NarrowLinear:
    """Change the layer's class, not the layer: whoever refers to it, or has hooked it, still does."""
    layer.__class__ = _narrow_class(type(layer))  # type: ignore[arg-type]
    assert isinstance(layer, NarrowLinear)
    layer.binding, layer.choice, layer.requested_backend = binding, choice, backend
    return layer


@cache
def _narrow_class(original: type[nn.Linear]) -> type[NarrowLinear]:
    return NarrowLinear if original is nn.Linear else type(original.__name__, (original, NarrowLinear), {})


def _close_fast_paths(model: nn.Module) -> None:
    """In inference PyTorch's encoder reads its linears' weights directly, unless one of its modules has a hook."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.linear1.register_forward_pre_hook(_nothing)
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def _nothing(*_: Any) -> None:
    return None


def _left(item: Found) -> Site:
    stored = DTYPE_NAMES.get(item.weight.dtype, str(item.weight.dtype))
    size = 0 if isinstance(item.weight, nn.UninitializedParameter) else item.weight.numel()
    return Site(item.name, stored, "unconverted", item.reason, size)


def _watch_optimizers(layers: Sequence[NarrowLinear], own: Optimizer | None) -> None:
    """A fused optimizer changes weights without a trace on them, so any other optimizer's step empties the cache."""
    watched, committing = weakref.WeakSet(layers), weakref.WeakSet([] if own is None else [own])

    def forget(optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in committing:
            for layer in watched:
                layer.binding.forget_weight()

    register_optimizer_step_post_hook(forget)


def _watch_commits(precision: Precision, layers: Sequence[NarrowLinear]) -> None:
    """Warn when backward passes pile up with no commit. A hook on a weight fires in compiled models too."""
    weight = next((layer.weight for layer in layers if layer.binding.scalers and layer.weight.requires_grad), None)
    if weight is None:
        return
    handle, commits, passes = weakref.ref(precision), 0, 0

    def count(_: Tensor) -> None:
        nonlocal commits, passes
        latest = live.commits if (live := handle()) else commits
        commits, passes = latest, passes + 1 if latest == commits else 1
        if passes == PASSES_WITHOUT_COMMIT:
            warnings.warn(
                f"{passes} backward passes have run without a commit, so the delayed scales are not moving. "
                "Pass optimizer= to convert, or call precision.commit() after each optimizer step.",
                stacklevel=1,
            )

    weight.register_post_accumulate_grad_hook(count)
