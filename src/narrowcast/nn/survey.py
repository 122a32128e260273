"""Finding the matmul weights of someone else's model, and what stands in the way of converting each."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.utils import parametrize

from narrowcast.sites import HEAD_REASON, ROUTER_REASON

_HEAD_NAMES = ("lm_head", "head", "output_head", "embed_out", "output")
_TABLES = (nn.Embedding, nn.EmbeddingBag)


@dataclass(frozen=True)
class Found:
    name: str
    weight: Tensor
    layer: nn.Linear | None
    """None if it cannot be converted."""
    reason: str = ""
    """Why it cannot be converted; or, with a `layer`, why it should not be unless a rule asks."""


def survey(model: nn.Module) -> Iterator[Found]:
    tables = {id(module.weight) for module in model.modules() if isinstance(module, _TABLES)}
    declared_head = model.get_output_embeddings() if callable(getattr(model, "get_output_embeddings", None)) else None  # type: ignore[operator]
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear):
            yield from _other_weights(name, module)
            continue
        parent_name, _, attribute = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        name = name or type(module).__name__
        if obstacle := _obstacle(module, parent):
            yield Found(name, module.weight, None, obstacle)
        elif module is declared_head or id(module.weight) in tables or name in _HEAD_NAMES or attribute == "lm_head":
            yield Found(name, module.weight, module, HEAD_REASON)
        elif attribute == "router" or (attribute == "gate" and hasattr(parent, "experts")):
            yield Found(name, module.weight, module, ROUTER_REASON)
        else:
            yield Found(name, module.weight, module)


def block_lists(model: nn.Module) -> dict[str, int]:
    """The length of each outermost list of transformer blocks, by the prefix of the names in it."""
    lists: dict[str, int] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential) and not name.startswith(tuple(lists)):
            # A Sequential is often just an MLP, with activations between bare layers.
            inner = (list(child.modules())[isinstance(module, nn.Sequential) :] for child in module)
            if len(module) and all(any(isinstance(m, nn.Linear) for m in modules) for modules in inner):
                lists[f"{name}.".lstrip(".")] = len(module)
    return lists


def place_among(lists: dict[str, int], site: str) -> tuple[int | None, int]:
    """Which block a site is in, if any, and of how many."""
    for prefix, length in lists.items():
        if site.startswith(prefix) and (number := site.removeprefix(prefix).partition(".")[0]).isdecimal():
            return int(number), length
    return None, 0


def _obstacle(layer: nn.Linear, parent: nn.Module) -> str | None:
    if type(layer).forward is not nn.Linear.forward or "forward" in vars(layer):
        return f"{type(layer).__name__} has a forward of its own"
    if isinstance(parent, nn.MultiheadAttention):
        return "nn.MultiheadAttention reads this weight directly"
    if isinstance(layer.weight, nn.UninitializedParameter):
        return "its weight is not initialised yet"
    if parametrize.is_parametrized(layer) or not isinstance(layer.weight, nn.Parameter):
        return "its weight is computed from other parameters"
    if not layer.weight.is_floating_point():
        return f"its weight is {layer.weight.dtype}"
    return None


def _other_weights(name: str, module: nn.Module) -> Iterator[Found]:
    """Matrices outside any nn.Linear. They are listed so that the report's share of narrow weights is true."""
    if isinstance(module, (*_TABLES, parametrize.ParametrizationList)):
        return
    for attribute, weight in module.named_parameters(recurse=False):
        if not isinstance(weight, nn.UninitializedParameter) and weight.ndim >= 2:
            path = name if name and attribute == "weight" else f"{name}.{attribute}".lstrip(".")
            yield Found(path, weight, None, f"{type(module).__name__} is not an nn.Linear")
