"""Grouped-query self-attention, with QK-norm for each head and rotary positions."""

import torch
from torch import Tensor, nn

from narrowcast.contract.settings import Shape
from narrowcast.models.norm import Norm
from narrowcast.models.projections import Blueprint, Projections
from narrowcast.nn.attention import CausalAttention


def rotary_table(shape: Shape, positions: int) -> Tensor:
    """The cosines and sines, as [2, positions, 1, head_dim / 2]. Made in FP64 on the CPU, so alike on every device."""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float64, device="cpu") / shape.head_dim
    angles = torch.arange(positions, dtype=torch.float64, device="cpu")[:, None, None] * shape.rope_theta**-exponents
    return torch.stack([angles.cos(), angles.sin()]).float()


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, dim=-1), rotary
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class SelfAttention(nn.Module):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        contract, self.head_dim = blueprint.contract, blueprint.shape.head_dim
        self.qkv = Projections(blueprint, name, "q_proj", "k_proj", "v_proj")
        self.q_norm = Norm(blueprint, f"{name}.q_norm", self.head_dim)
        self.k_norm = Norm(blueprint, f"{name}.k_norm", self.head_dim)
        self.core = CausalAttention(
            contract.precision.attention, contract.attention_backend, self.head_dim, contract.device
        )
        self.out = Projections(blueprint, name, "o_proj")

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        """x: [batch, sequence, width]."""
        q, k, v = (torch.unflatten(part, -1, (-1, self.head_dim)) for part in self.qkv(x))
        v = v if self.q_norm.stash is None else v.contiguous()  # as a view, it would keep the wide Q and K alive
        mixed = self.core(_rotate(self.q_norm(q), rotary), _rotate(self.k_norm(k), rotary), v)
        return self.out(mixed.flatten(2))[0]
