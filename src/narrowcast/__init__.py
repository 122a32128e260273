"""Train transformers in narrow floating-point formats, chosen per body and per layer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from narrowcast.casts import Cast
from narrowcast.errors import CheckError, InputError, NarrowcastError
from narrowcast.recipes import Recipe, recipe
from narrowcast.sites import Site

if TYPE_CHECKING:
    from narrowcast.nn.convert import convert
    from narrowcast.nn.precision import Precision
    from narrowcast.optim.adamw import AdamW
    from narrowcast.quant.quantized import Quantized, quantize
    from narrowcast.quant.rounding import cast

__version__ = "0.1.0"
__all__ = [
    "AdamW",
    "Cast",
    "CheckError",
    "InputError",
    "NarrowcastError",
    "Precision",
    "Quantized",
    "Recipe",
    "Site",
    "cast",
    "convert",
    "quantize",
    "recipe",
]

# These need torch, which takes seconds to import: `narrowcast --help` should not wait for it.
_LAZY = {
    "AdamW": "optim.adamw",
    "Precision": "nn.precision",
    "Quantized": "quant.quantized",
    "cast": "quant.rounding",
    "convert": "nn.convert",
    "quantize": "quant.quantized",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'narrowcast' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"narrowcast.{_LAZY[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
