"""Where a model counts what is not a matmul."""

from collections.abc import Iterator

from torch import nn

from narrowcast.models.mlp import SwiGlu
from narrowcast.models.norm import HeadNorms, Norm
from narrowcast.nn.attention import CausalAttention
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
