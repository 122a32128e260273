"""RMSNorm, with an FP32 master gain."""

from torch import Tensor, nn

from narrowcast.models.projections import Blueprint, Slot
from narrowcast.nn.activations import rms_norm


class Norm(nn.Module):
    def __init__(self, blueprint: Blueprint, name: str, size: int) -> None:
        super().__init__()
        self.name, self.eps = name, blueprint.shape.norm_eps
        self.weight = blueprint.parameter(size, wide=True)
        self.stash = blueprint.stash()

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, self.stash)

    def slots(self) -> dict[str, Slot]:
        return {f"{self.name}.weight": Slot(self.weight)}
