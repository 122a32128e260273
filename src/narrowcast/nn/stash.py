"""What norms and SwiGLU keep for backward: their input itself, or block-scaled FP8. Forward passes are not rounded."""

import torch
from torch import Tensor

from narrowcast.backends.interface import Backend
from narrowcast.nn.tally import Tally
from narrowcast.quant.quantized import Quantized
from narrowcast.recipes import STASH_CAST

Kept = tuple[Tensor, Tensor | None]


class Stash:
    """One module's. It counts each time that it narrows."""

    def __init__(self, backend: Backend, narrow: bool) -> None:
        self.backend, self.narrow, self.tally = backend, narrow, Tally()

    def keep(self, x: Tensor, recording: bool) -> Kept:
        """x: [tokens, width]."""
        if not (self.narrow and recording):
            return x, None
        q, _ = self.backend.quantize(x, STASH_CAST, None, True, False)
        assert q is not None
        q = q.packed()
        self.tally.add(f"fp{8 * q.data.element_size()}")
        return q.data, q.scale

    def restore(self, data: Tensor, scale: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return data if scale is None else self.backend.restore(Quantized(data, scale, STASH_CAST, shape), dtype)
