"""The decoder: Qwen3's architecture and weight names, with each matmul under its site's recipe."""

import hashlib
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from narrowcast.contract.contract import Contract
from narrowcast.models.attention import SelfAttention, rotary_table
from narrowcast.models.loss import head_loss
from narrowcast.models.mlp import Mixture, SwiGlu
from narrowcast.models.norm import Norm
from narrowcast.models.projections import Blueprint, SiteGroup, Slot
from narrowcast.nn.precision import Precision

INIT_STD = 0.02
_GRAPHS = 256
"""Blocks share compiled graphs, one for each mix of recipes, mode and shape: more than PyTorch's limit of 8."""


class Block(nn.Module):
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        super().__init__()
        shape = blueprint.shape
        self.attention_norm = Norm(blueprint, f"{name}.input_layernorm", shape.width)
        self.attention = SelfAttention(blueprint, f"{name}.self_attn")
        self.mlp_norm = Norm(blueprint, f"{name}.post_attention_layernorm", shape.width)
        self.mlp = (Mixture if shape.experts else SwiGlu)(blueprint, f"{name}.mlp")

    def forward(self, x: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor | None]:
        """The new residual stream, and the balance loss if there are experts."""
        x = x + self.attention(self.attention_norm(x), rotary)
        if isinstance(self.mlp, SwiGlu):
            return x + self.mlp(self.mlp_norm(x)), None
        out, balance = self.mlp(self.mlp_norm(x))
        return x + out, balance


class Decoder(nn.Module):
    """Built with its initial weights, or with `weights` by name."""

    def __init__(self, contract: Contract, weights: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        blueprint, self.shape, self.control = Blueprint(contract), contract.model, contract.control
        self.dtype = torch.bfloat16 if contract.narrow_stream else torch.float32
        self.embedding = blueprint.parameter(self.shape.vocab, self.shape.width)
        self.blocks = nn.ModuleList(Block(blueprint, f"model.layers.{n}") for n in range(self.shape.layers))
        self.norm = Norm(blueprint, "model.norm", self.shape.width)
        self.head = SiteGroup(blueprint, [blueprint.sites["lm_head"]], self.embedding if self.shape.tied else None)
        self.rotary = rotary_table(self.shape, contract.schedule.sequence).to(blueprint.device)

        for name, slot in self.slots().items():
            if not slot.weight.is_meta:
                slot.weight.copy_(
                    self.initial(name, slot.weight, contract.schedule.seed) if weights is None else weights[name]
                )
        self._contract, self._sites = contract, contract.sites
        self.precision = Precision(self.groups(), seed=contract.schedule.seed)
        self.scales_loss = any(group.binding.recipe.scales_loss for group in self.groups())
        if self.control.compile:
            torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _GRAPHS)
            for block in self.blocks:
                block.compile(fullgraph=True, dynamic=False)

    def groups(self) -> list[SiteGroup]:
        return [module for module in self.modules() if isinstance(module, SiteGroup)]

    def enter(self, step: int) -> None:
        """Take up the recipes that the schedule has for this step."""
        contract = self._contract
        if (due := contract.sites_at(step)) is not self._sites:
            self._sites, named = due, {site.name: site for site in due}
            for group in self.groups():
                sites = [named[site.name] for site in group.binding.sites]
                group.binding.switch(sites, contract.precision.recipe(sites[0].recipe), group.weight, contract.device)
            self.precision.gather()
            self.scales_loss = any(group.binding.recipe.scales_loss for group in self.groups())

    def forward(self, tokens: Tensor, loss_scale: float = 1.0) -> tuple[Tensor, Tensor]:
        """tokens [batch, sequence + 1] → the mean cross-entropy, and the loss to descend: with the balance, scaled."""
        hidden, balances = self._hidden(tokens[:, :-1])
        scaled = head_loss(self.head, hidden.flatten(0, 1), tokens[:, 1:].flatten(), self.control.compile, loss_scale)
        loss = scaled if loss_scale == 1 else scaled / loss_scale
        return loss, scaled + loss_scale * self.shape.balance * torch.stack(balances).mean() if balances else scaled

    def next_logits(self, tokens: Tensor) -> Tensor:
        """tokens [batch, sequence] → the logits of the token that follows, [batch, vocab]."""
        return self.head(self._hidden(tokens)[0][:, -1]).float()

    def slots(self) -> dict[str, Slot]:
        """Every weight under its Qwen3 name, however the sites are grouped. A tied head is listed once."""
        slots = {"model.embed_tokens.weight": Slot(self.embedding)}
        for module in self.modules():
            if isinstance(module, Norm | SiteGroup) and module.weight is not self.embedding:
                slots |= module.slots()
        return slots

    def initial(self, name: str, like: Tensor, seed: int) -> Tensor:
        """Each weight has a random stream of its own, so that a seed means the same weights under any precision."""
        if like.ndim == 1:
            return torch.ones_like(like)
        stream = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])
        # The two projections that write to the residual stream shrink with depth, so that its variance does not grow.
        writes_back = name.endswith(("o_proj.weight", "down_proj.weight"))
        std = INIT_STD / (2 * self.shape.layers) ** 0.5 if writes_back else INIT_STD
        generator = torch.Generator(like.device).manual_seed(stream)
        return torch.randn(like.shape, generator=generator, device=like.device).mul_(std).to(like.dtype)

    def _hidden(self, tokens: Tensor) -> tuple[Tensor, list[Tensor]]:
        table = self.embedding.float() if tokens.is_cpu else self.embedding  # a CPU sums gradients in its dtype
        x, rotary = F.embedding(tokens, table).to(self.dtype), self.rotary[:, : tokens.shape[1]]
        balances = []
        for block in self.blocks:
            if self.control.recompute and torch.is_grad_enabled():
                x, balance = checkpoint(block, x, rotary, use_reentrant=False, preserve_rng_state=False)
            else:
                x, balance = block(x, rotary)
            balances += [] if balance is None else [balance]
        return self.norm(x), balances
