"""Where a model counts what ran."""

from collections.abc import Iterator

from torch import nn

from narrowcast.models.mlp import SwiGlu
from narrowcast.models.norm import HeadNorms, Norm
from narrowcast.models.projections import SiteGroup
from narrowcast.nn.attention import CausalAttention
from narrowcast.nn.layers import members_of
from narrowcast.nn.tally import Tally

SAVERS = (Norm, HeadNorms, SwiGlu)
"""The modules that can keep narrow activations."""


def module_tallies(model: nn.Module) -> Iterator[tuple[str, nn.Module, Tally]]:
    """Each attention's and each saver's, after its name and itself."""
    for name, module in model.named_modules():
        if isinstance(module, CausalAttention):
            yield name, module, module.tally
        elif isinstance(module, SAVERS):
            yield name, module, module.stash.tally


def tallies_of(model: nn.Module) -> list[Tally]:
    """Those, and each matmul's. Alike modules list theirs in the same order."""
    groups = [module for module in model.modules() if isinstance(module, SiteGroup)]
    bindings = [layer.binding for layer in groups] + [member.binding for member in members_of(model)]
    return [tally for _, _, tally in module_tallies(model)] + [t for b in bindings for t in b.tallies.values()]
