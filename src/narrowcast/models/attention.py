"""Grouped-query self-attention, with QK-norm for each head and rotary positions."""

import torch
from torch import Tensor, nn

from narrowcast.contract.settings import Shape
from narrowcast.models.norm import HeadNorms
from narrowcast.models.projections import Blueprint, Projections
from narrowcast.nn.attention import CausalAttention
from narrowcast.nn.deferred import Activation
from narrowcast.nn.linear import Branch


def rotary_table(shape: Shape, positions: int) -> Tensor:
    """The cosines and sines, as [2, positions, 1, head_dim / 2]. Made in FP64 on the CPU, so alike on every device."""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float64, device="cpu") / shape.head_dim
    angles = torch.arange(positions, dtype=torch.float64, device="cpu")[:, None, None] * shape.rope_theta**-exponents
    return torch.stack([angles.cos(), angles.sin()]).float()


class SelfAttention(nn.Module):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        contract = blueprint.contract
        self.qkv = Projections(blueprint, name, "q_proj", "k_proj", "v_proj")
        self.norms = HeadNorms(blueprint, name)
        self.core = CausalAttention(
            contract.precision.attention, contract.attention_backend, blueprint.shape.head_dim, contract.device
        )
        self.out = Projections(blueprint, name, "o_proj")

    def forward(self, x: Activation, rotary: Tensor) -> Branch:
        """x: [batch, sequence, width]."""
        q, k, v = self.norms(self.qkv.branch(x), rotary)
        return self.out.branch(self.core.joined(q, k, v, self.out.input_cast()))
