"""The norms, with FP32 master gains."""

from torch import Tensor, nn

from narrowcast.models.projections import Blueprint, Slot
from narrowcast.nn.binding import FusedCast
from narrowcast.nn.deferred import Deferred
from narrowcast.nn.linear import Branch
from narrowcast.nn.norms import rms_norm, split_heads


class Norm(nn.Module):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        self.name, self.eps = name, blueprint.shape.norm_eps
        self.weight = blueprint.parameter(blueprint.shape.width, wide=True)
        self.stash = blueprint.stash()

    def forward(
        self, x: Tensor, *, branch: Branch | None = None, reader: FusedCast | None = None
    ) -> tuple[Tensor, Deferred]:
        """The residual stream to go on with, and its norm."""
        return rms_norm(x, self.weight, self.eps, self.stash, branch, reader)

    def slots(self) -> dict[str, Slot]:
        return {f"{self.name}.weight": Slot(self.weight)}


class HeadNorms(nn.Module):
    """From the projection to Q, K and V."""

    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        self.name, self.shape = name, blueprint.shape
        self.q_gain, self.k_gain = (blueprint.parameter(self.shape.head_dim, wide=True) for _ in "qk")
        self.stash = blueprint.stash()

    def forward(self, qkv: Branch, rotary: Tensor) -> tuple[Deferred, Deferred, Tensor]:
        assert qkv.values is not None
        shape = self.shape
        heads = qkv.values.view(*qkv.values.shape[:2], -1, shape.head_dim)
        return split_heads(
            heads, shape.heads, self.q_gain, self.k_gain, shape.norm_eps, rotary, self.stash, qkv.handover
        )

    def slots(self) -> dict[str, Slot]:
        return {f"{self.name}.q_norm.weight": Slot(self.q_gain), f"{self.name}.k_norm.weight": Slot(self.k_gain)}
