"""SwiGLU, dense or as a dropless mixture of experts."""

import torch
from torch import Tensor, nn

from narrowcast.models.projections import Blueprint, Projections, SiteGroup
from narrowcast.nn.activations import swiglu


class SwiGlu(nn.Module):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        self.gate_up = Projections(blueprint, name, "gate_proj", "up_proj")
        self.down = Projections(blueprint, name, "down_proj")
        self.stash = blueprint.stash()

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        gate, up = self.gate_up(x, ends)
        return self.down(swiglu(gate, up, self.stash), ends)[0]


class Mixture(nn.Module):
    """Every token goes to its top experts, however many choose the same one. No shape depends on the routing."""

    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        self.top_k = blueprint.shape.top_k
        self.router = Projections(blueprint, name, "gate")
        self.experts = SwiGlu(blueprint, f"{name}.experts")
        self._bindings = [module.binding for module in self.experts.modules() if isinstance(module, SiteGroup)]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the balance loss: 1 when the load is even, and larger when it is not."""
        tokens = x.flatten(0, -2)
        probabilities = self.router(tokens.float())[0].softmax(-1)
        weights, choices = probabilities.topk(self.top_k)
        experts = probabilities.shape[-1]
        alignment = max([binding.row_alignment for binding in self._bindings])  # all are powers of two
        slots, counts, ends, rows = seat(choices.flatten(), experts, alignment)

        copies = tokens[:, None].expand(-1, self.top_k, -1).flatten(0, 1)
        seated = tokens.new_zeros(rows, tokens.shape[-1]).index_copy(0, slots, copies)
        answers = self.experts(seated, ends).index_select(0, slots).view(*choices.shape, -1)
        shares = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        balance = experts * (counts / choices.numel() * probabilities.mean(0)).sum()
        return (answers * shares[..., None]).sum(1).view_as(x), balance


def seat(choices: Tensor, experts: int, alignment: int) -> tuple[Tensor, Tensor, Tensor, int]:
    """Give each choice a row, so that an expert's rows are together and start at a multiple of `alignment`.

    Returns each choice's row, each expert's count and end, and a number of rows that is enough for any routing.
    """
    arrivals = (choices == torch.arange(experts, device=choices.device)[:, None]).cumsum(1)
    counts = arrivals[:, -1]
    padded = (counts + alignment - 1) // alignment * alignment
    ends = padded.cumsum(0)
    slots = (ends - padded)[choices] + arrivals.gather(0, choices[None])[0] - 1
    rows = (len(choices) + experts * (alignment - 1)) // alignment * alignment
    return slots, counts, ends.int(), rows
