"""RMSNorm, with an FP32 master gain."""

import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.models.projections import Blueprint, Slot


class Norm(nn.Module):
    def __init__(self, blueprint: Blueprint, name: str, size: int) -> None:
        super().__init__()
        self.name, self.eps = name, blueprint.shape.norm_eps
        self.weight = blueprint.parameter(size)

    def forward(self, x: Tensor) -> Tensor:
        # The fused kernel wants one dtype for both, and works in FP32 inside.
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)

    def slots(self) -> dict[str, Slot]:
        return {f"{self.name}.weight": Slot(self.weight)}
