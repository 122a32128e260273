"""Rounding onto a format's grid: to nearest with ties to even, or stochastically."""

import torch
from torch import Tensor

from narrowcast.errors import InputError
from narrowcast.formats import FORMATS, Format, format_named

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# For each dtype that we round in: the integers of its size, its exponent field and its mantissa's width.
_LAYOUTS = {torch.float32: (torch.int32, 0xFF << 23, 23), torch.float64: (torch.int64, 0x7FF << 52, 52)}


def round_to_grid(x: Tensor, element: Format, noise: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Round finite FP32 or FP64 values, no larger than the format's largest, onto its grid. `out` may be `x`.

    Adding a constant so large that its last place is the grid's spacing makes the adder do the rounding. With
    `noise`, uniform int16, each value first moves by under half a spacing either way, which makes the result unbiased.
    """
    integers, exponent_field, mantissa_bits = _LAYOUTS[x.dtype]
    binade = (x.view(integers) & exponent_field).view(x.dtype).clamp_min_(element.min_normal)
    if noise is not None:
        x = torch.addcmul(x, noise.float().add_(0.5), binade, value=2.0 ** (-16 - element.mantissa_bits), out=out)
    shift = 1.5 * 2.0 ** (mantissa_bits - element.mantissa_bits)
    return torch.add(x, binade, alpha=shift, out=out).sub_(binade, alpha=shift)


def round_to_bf16(x: Tensor, noise: Tensor) -> Tensor:
    """Stochastically, from FP32: the noise carries into the upper half as often as the lower half is large."""
    bits = noise.int().add_(2**15).add_(x.view(torch.int32)).bitwise_right_shift_(16)
    return torch.where(x.isnan(), torch.nan, bits.short().view(torch.bfloat16))


def cast(x: Tensor, format: str) -> Tensor:
    """`x` rounded onto a format's grid, unscaled, in x's dtype. No gradient flows through it.

    In 8 bits and fewer, finite overflow saturates. NaN stays NaN, and Inf becomes NaN where the format has no Inf.
    """
    element = format_named(format)
    x = floating(x, "cast")
    if not element.narrow and x.dtype != torch.float64:
        return x.to(DTYPES[element.name], copy=True).to(x.dtype)

    # FP64 is rounded as FP64: a stop at FP32 on the way would round twice.
    wide = x if x.dtype == torch.float64 else x.float()
    limit = element.max if element.narrow else 2 * FORMATS["fp32"].max
    rounded = round_to_grid(wide.clamp(-limit, limit), element)
    overflowed = wide.isinf() | (rounded.abs() > element.max)
    return (
        rounded.masked_fill_(overflowed, torch.inf if element.has_infinity else torch.nan).copysign_(wide).to(x.dtype)
    )


def floating(x: Tensor, function: str) -> Tensor:
    """A user's argument, detached, if it is a floating-point tensor."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"{function} takes a floating-point torch.Tensor, not {found}.")
    return x.detach()
