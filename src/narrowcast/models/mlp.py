"""SwiGLU, dense or as a dropless mixture of experts."""

from torch import Tensor, nn

from narrowcast.models.projections import Blueprint, Projections, SiteGroup
from narrowcast.nn.deferred import Activation
from narrowcast.nn.linear import Branch
from narrowcast.nn.routing import through_experts
from narrowcast.nn.swiglu import gated_mlp, gated_mlp_branch, swiglu


class SwiGlu(nn.Module):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        self.gate_up = Projections(blueprint, name, "gate_proj", "up_proj")
        self.down = Projections(blueprint, name, "down_proj")
        self.stash = blueprint.stash()

    def forward(self, x: Activation, ends: Tensor | None = None) -> Tensor:
        gate_up, down = self.gate_up.only_group(), self.down.only_group()
        if gate_up is None or down is None:
            return self.down(swiglu(self.gate_up(x, ends), self.stash), ends)
        return gated_mlp(x, gate_up, down, self.training, ends, self.stash)

    def branch(self, x: Activation) -> Branch:
        """A dense one's output, for a reader that can cast the gradient."""
        gate_up, down = self.gate_up.only_group(), self.down.only_group()
        if gate_up is None or down is None:
            return Branch(self(x))
        return gated_mlp_branch(x, gate_up, down, self.training, self.stash)


class Mixture(nn.Module):
    """Every token goes to its top experts, however many choose the same one."""

    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        self.top_k = blueprint.shape.top_k
        self.router = Projections(blueprint, name, "gate")
        self.experts = SwiGlu(blueprint, f"{name}.experts")
        self._groups = [module for module in self.experts.modules() if isinstance(module, SiteGroup)]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the balance loss: 1 when the load is even, and larger when it is not."""
        tokens = x.flatten(0, -2)
        probabilities = self.router(tokens.float()).softmax(-1)
        weights, choices = probabilities.topk(self.top_k)
        experts, shares = probabilities.shape[-1], (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        bindings = [group.binding for group in self._groups]
        out, counts = through_experts(self.experts, bindings, tokens, choices, shares, experts)
        return out.view_as(x), experts * (counts / choices.numel() * probabilities.mean(0)).sum()
