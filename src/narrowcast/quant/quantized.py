"""A tensor as elements and a scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowcast.formats import FORMATS
from narrowcast.quant.rounding import DTYPES, floating
from narrowcast.quant.scaling import amax_of, scale_for
from narrowcast.recipes import Cast, recipe_named


@dataclass(frozen=True, eq=False)
class Quantized:
    """value = element × scale. The scale is this object's own, so nothing that happens later changes its value."""

    data: Tensor
    """The elements. A backend may pad its last two axes with zeros."""
    scale: Tensor | None
    """FP32, one for each matrix; None for formats of 16 bits and more."""
    cast: Cast
    shape: tuple[int, ...]
    widened: Tensor | None = None
    """The same elements in a dtype that the device multiplies, if a backend has them at hand."""

    @property
    def elements(self) -> Tensor:
        """`data` without its padding."""
        if tuple(self.data.shape) == self.shape:
            return self.data
        return self.data[..., : self.shape[-2], : self.shape[-1]]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scale is None else self.scale.nbytes)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.elements.to(torch.float32, copy=True)
        return (values if self.scale is None else values.mul_(self.scale)).to(dtype)


def encode(
    x: Tensor, element: str, scaled: bool, frozen: Tensor | None, pending: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The FP8 elements and the scale of `x` ([rows, columns] or [experts, rows, columns]). See `Delayed`."""
    largest = FORMATS[element].max
    amax = amax_of(x)
    if pending is not None:
        torch.maximum(pending, amax.view_as(pending), out=pending)
    scale = scale_for(amax, largest) if scaled else torch.ones_like(amax)
    if frozen is not None:
        scale = torch.where(frozen.view_as(scale) > 0, frozen.view_as(scale), scale)
    # The clamp would turn Inf into a plausible number, so the scale carries the bad news instead.
    scale = torch.where(amax.isfinite(), scale, torch.nan)
    elements = x * scale.reciprocal()
    if frozen is not None or not scaled:  # under its own scale, nothing is out of range
        elements.clamp_(-largest, largest)
    return elements.to(DTYPES[element], memory_format=torch.contiguous_format), scale


def quantize(x: Tensor, recipe: str) -> Quantized:
    """`x` under a recipe's forward activation cast. With no history here, a delayed scale comes from `x` itself."""
    cast = recipe_named(recipe).input.rows
    x = floating(x, "quantize")
    if not cast.element.narrow:
        return Quantized(x.to(DTYPES[cast.element.name], copy=True), None, cast, tuple(x.shape))
    elements, scale = encode(x.float().reshape(1, x.numel()), cast.element.name, cast.scaling != "none", None, None)
    return Quantized(elements.view(x.shape), scale.view(()), cast, tuple(x.shape))
