"""An activation that its reader will work out, so that it need not be written wide."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.backends.formulas import Formula, Source
from narrowcast.backends.interface import Backend
from narrowcast.opaque import function_output


class Deferred(NamedTuple):
    stand_in: Tensor
    """It has the activation's shape and its place in autograd's graph, and no values."""
    formula: Formula
    backend: Backend


Activation = Tensor | Deferred


def stand_in_for(x: Tensor) -> Tensor:
    return function_output(x.new_empty_strided(x.shape, [0] * x.ndim))


def parts(x: Activation) -> tuple[Tensor, Formula | None]:
    """What takes the gradient, and what gives the values if that does not."""
    return (x.stand_in, x.formula) if isinstance(x, Deferred) else (x, None)


def source_of(x: Tensor, formula: Formula | None) -> Source:
    return x if formula is None else formula


def written(x: Activation) -> Tensor:
    """For a reader that takes only tensors."""
    return _Written.apply(x.stand_in, x.formula, x.backend) if isinstance(x, Deferred) else x


class _Written(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, formula: Formula, backend: Backend) -> Tensor:
        return function_output(backend.evaluate(formula).view(stand_in.shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None
