"""What a site, or a group of sites, needs at run time: its recipe, its backend and its own state."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from narrowcast.backends.select import linear_backend
from narrowcast.formats import FORMATS
from narrowcast.hardware import Device
from narrowcast.nn.scales import Scaler
from narrowcast.nn.tally import Tally
from narrowcast.quant.quantized import Quantized
from narrowcast.quant.rounding import DTYPE_NAMES
from narrowcast.recipes import Cast, recipe_named
from narrowcast.sites import Site

BothWays = tuple[Quantized | None, Quantized | None]
Watcher = Callable[[str, Tensor, Quantized | None], None]
"""Is shown the input, the weight and the grad, each with its cast, and the output."""


def matmul_label(backend: str, a: Cast, b: Cast) -> str:
    """How a tally names a matmul."""
    return f"{backend} {a.label}×{b.label}"


class Binding:
    def __init__(self, sites: Sequence[Site], weight: Tensor, device: Device, cache_weight: bool) -> None:
        self.recipe = recipe_named(sites[0].recipe)
        self.tallies = {matmul: Tally() for matmul in self.recipe.matmuls}
        self.scalers = {
            name: Scaler(operand.rows.element, weight.shape[:-2].numel() if name == "weight" else 1, weight.device)
            for name, operand in self.recipe.operands.items()
            if operand.rows.scaling == "delayed"
        }
        self.cache_weight = cache_weight
        self.watcher: Watcher | None = None
        self._cached: BothWays | None = None
        self._cached_from = (0, 0)
        self.place(sites, weight, device)

    def place(self, sites: Sequence[Site], weight: Tensor, device: Device) -> None:
        """Take up the sites' backend, and follow `weight` to its device."""
        self.backend = linear_backend(sites[0].backend, self.recipe, device, experts=weight.ndim == 3)
        self.sites, self.device = tuple(sites), weight.device
        for scaler in self.scalers.values():
            scaler.move(weight.device)
        self.forget_weight()

    def quantize(self, name: str, x: Tensor, rows: bool, columns: bool, learning: bool) -> BothWays:
        """The operand `name` in the orientations asked for: in one pass, where their casts agree."""
        operand = self.recipe.operands[name]
        delayed = self.scalers[name].view(learning) if name in self.scalers else None
        if rows and columns and operand.rows != operand.columns:
            by_rows, _ = self.backend.quantize(x, operand.rows, delayed, True, False)
            _, by_columns = self.backend.quantize(x, operand.columns, delayed, False, True)
        else:
            cast = operand.rows if rows else operand.columns
            by_rows, by_columns = self.backend.quantize(x, cast, delayed, rows, columns)
        if self.watcher is not None:
            self.watcher(name, x, by_rows)
        return by_rows, by_columns

    def quantize_weight(self, weight: Tensor, columns: bool, learning: bool) -> BothWays:
        # A compiled graph can neither read a version nor fill the cache: it uses what `recast_weight` left there.
        if self.cache_weight and not torch.compiler.is_compiling() and self._cached_from != _revision(weight):
            self.recast_weight(weight)
        if self._cached is None:
            return self.quantize("weight", weight, True, columns, learning)
        if self.watcher is not None:
            self.watcher("weight", weight, self._cached[0])
        return self._cached[0], self._cached[1] if columns else None

    def recast_weight(self, weight: Tensor) -> None:
        """Fill the cache, if there is one."""
        self.forget_weight()
        if not self.cache_weight:
            return
        with torch.inference_mode(False), torch.no_grad():
            if "weight" in self.scalers:
                self.scalers["weight"].pending.zero_()
            self._cached = self.quantize("weight", weight.detach(), True, True, learning=True)
        self._cached_from = _revision(weight)

    @property
    def cached(self) -> list[Tensor]:
        return [q.data for q in self._cached or () if q is not None]

    def forget_weight(self) -> None:
        self._cached, self._cached_from = None, (0, -1)

    def multiply(
        self,
        matmul: str,
        a: Quantized,
        b: Quantized,
        dtype: torch.dtype,
        ends: Tensor | None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Run one of the three matmuls, a × bᵀ, and count it by what it was really given."""
        self.tallies[matmul].add(matmul_label(self.backend.name, _as_stored(a), _as_stored(b)))
        # Hopper's fast accumulator keeps about 14 bits: enough for a width, but not for a sum over all tokens.
        fast = matmul == "output"
        if ends is None:
            out = self.backend.matmul(a, b, dtype, bias, fast)
        else:
            out = self.backend.grouped_matmul(a, b, ends, dtype, fast)
        if self.watcher is not None and matmul == "output":
            self.watcher(matmul, out, None)
        return out


def _as_stored(q: Quantized) -> Cast:
    """Its cast, with the format that its bytes are really in."""
    return Cast(FORMATS[DTYPE_NAMES[q.data.dtype]], q.cast.scaling)


def _revision(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version
