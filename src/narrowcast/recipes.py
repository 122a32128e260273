"""Recipes for linear layers and kinds of attention, as rows of data."""

from dataclasses import dataclass
from typing import Literal

from narrowcast.errors import one_of
from narrowcast.formats import BF16, E4M3, E5M2, FP32, Format

Scaling = Literal["none", "current", "delayed"]


@dataclass(frozen=True)
class Cast:
    """How one operand of one matmul is rounded. Always: value = element × scale."""

    element: Format
    scaling: Scaling = "none"

    @property
    def label(self) -> str:
        return self.element.name if self.scaling == "none" else f"{self.element.name}/{self.scaling}"


@dataclass(frozen=True)
class Operand:
    """A matrix enters two matmuls: one contracts along its rows, the other along its columns."""

    rows: Cast
    columns: Cast


@dataclass(frozen=True)
class Recipe:
    """The six casts of a linear layer.

    output          = input.rows   × weight.rows
    input gradient  = grad.rows    × weight.columns
    weight gradient = grad.columns × input.columns
    """

    name: str
    input: Operand
    weight: Operand
    grad: Operand

    @property
    def operands(self) -> dict[str, Operand]:
        return {"input": self.input, "weight": self.weight, "grad": self.grad}

    @property
    def matmuls(self) -> dict[str, tuple[Cast, Cast]]:
        return {
            "output": (self.input.rows, self.weight.rows),
            "input_grad": (self.grad.rows, self.weight.columns),
            "weight_grad": (self.grad.columns, self.input.columns),
        }

    @property
    def elements(self) -> list[Format]:
        return [cast.element for pair in self.matmuls.values() for cast in pair]

    @property
    def narrow(self) -> bool:
        return any(element.narrow for element in self.elements)


def _row(name: str, forward: Format, grad: Format, scaling: Scaling = "none") -> Recipe:
    forward_cast, grad_cast = Cast(forward, scaling), Cast(grad, scaling)
    both_ways = Operand(forward_cast, forward_cast)
    return Recipe(name, input=both_ways, weight=both_ways, grad=Operand(grad_cast, grad_cast))


RECIPES = {
    row.name: row
    for row in (
        _row("fp32", FP32, FP32),
        _row("bf16", BF16, BF16),
        _row("fp8", E4M3, E5M2, "current"),
        _row("fp8_delayed", E4M3, E5M2, "delayed"),
        _row("fp8_unscaled", E4M3, BF16),
        _row("fp8_naive", E4M3, E5M2),
    )
}


def recipe_named(name: str) -> Recipe:
    return RECIPES[one_of("recipe", name, RECIPES)]


@dataclass(frozen=True)
class AttentionKind:
    name: str
    alias: str
    head_dims: tuple[int, ...] | None = None
    """The head dimensions that it takes; None for any."""
    capabilities: tuple[int, ...] | None = None
    """The major compute capabilities that its kernel is built for; None if PyTorch runs it everywhere."""


ATTENTIONS = {
    row.name: row
    for row in (
        AttentionKind("flash", "scalar_flash"),
        AttentionKind("packed_fp4", "hopper_wgmma_packed_fp4", head_dims=(64, 256), capabilities=(9,)),
    )
}


def attention_named(name: str) -> AttentionKind:
    names = ATTENTIONS | {row.alias: row for row in ATTENTIONS.values()}
    return names[one_of("attention", name, names)]
