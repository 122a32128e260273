"""A Hugging Face causal language model under a contract: its own code, with our linears and our attention."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from narrowcast.contract.contract import Contract
from narrowcast.contract.layout import Pretrained
from narrowcast.errors import InputError
from narrowcast.models.base import Model
from narrowcast.models.decoder import allow_a_graph_a_block
from narrowcast.models.describe import empty_model
from narrowcast.models.projections import Slot
from narrowcast.nn.attention import CausalAttention
from narrowcast.nn.conversion import Conversion
from narrowcast.nn.survey import block_lists, survey
from narrowcast.quant.rounding import DTYPES
from narrowcast.sites import UNCONVERTED, Choice

_ATTENTION, _CORE = "narrowcast", "_narrowcast_attention"
_UNSUPPORTED = {"softcap": "caps its scores", "s_aux": "has sinks", "position_bias": "adds a bias to its scores"}


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """As transformers calls it: all are [batch, heads, sequence, head_dim], and the mask is None if simply causal."""
    for option, what in _UNSUPPORTED.items():
        if options.get(option) is not None:
            raise InputError(f"This model's attention {what}, which narrowcast's cannot. Use convert in your own loop.")
    if scaling is not None and abs(scaling * q.shape[-1] ** 0.5 - 1) > 1e-6:
        q = q * (scaling * q.shape[-1] ** 0.5)
    q, k, v = (x.transpose(1, 2).to(v.dtype) for x in (q, k, v))
    return getattr(module, _CORE)(q, k, v, mask).contiguous(), None


transformers.AttentionInterface.register(_ATTENTION, _attention)
transformers.AttentionMaskInterface.register(_ATTENTION, transformers.AttentionMaskInterface()["sdpa"])


class PretrainedModel(Model):
    def __init__(self, contract: Contract, weights: Mapping[str, Tensor]) -> None:
        super().__init__(contract)
        assert isinstance(contract.model, Pretrained)
        self.inner = empty_model(contract.model.config, contract.device.name, attn_implementation=_ATTENTION).train()
        found = list(survey(self.inner))
        self._check_matches({item.name for item in found}, weights)
        routers = {weight.name for weight in contract.model.matmuls if weight.role in ("router", "unconverted")}
        self._wide = [item.weight for item in found if item.name in routers]
        for p in self.inner.parameters():
            if p.ndim > 1 and not any(p is wide for wide in self._wide):
                p.data = p.data.to(DTYPES[contract.optimizer.weights])
        for name, live in self.weights().items():
            live.copy_(weights[name])

        own, control = contract.precision.own, contract.control
        choices = {site.name: Choice.of(site, own) for site in contract.sites if site.backend != UNCONVERTED}
        cache, seed = contract.precision.cache_weights, contract.schedule.seed
        self.precision = Conversion(self.inner, found, choices, control.backend, cache, seed=seed)
        self._take_over_attention()
        # A BF16 table would start the residual stream in BF16, whatever the rest of the contract says.
        self.inner.get_input_embeddings().register_forward_hook(lambda _, __, out: out.float())
        if control.recompute:
            self.inner.gradient_checkpointing_enable({"use_reentrant": False})
        if control.compile:
            allow_a_graph_a_block()
            for prefix in block_lists(self.inner):
                for block in self.inner.get_submodule(prefix.rstrip(".")):
                    block.compile(dynamic=False)

    def forward(self, tokens: Tensor, loss_scale: float = 1.0) -> tuple[Tensor, Tensor]:
        out = self._run(tokens[:, :-1])
        loss = F.cross_entropy(out.logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        balance = getattr(out, "aux_loss", None)
        return loss, loss_scale * (loss if balance is None else loss + self.inner.config.router_aux_loss_coef * balance)

    def next_logits(self, tokens: Tensor) -> Tensor:
        return self._run(tokens).logits[:, -1].float()

    def slots(self) -> dict[str, Slot]:
        return {name: Slot(p) for name, p in self.inner.named_parameters()}

    def wide_matrices(self) -> list[Tensor]:
        return self._wide

    def weights(self) -> dict[str, Tensor]:
        kept = self.inner.state_dict().keys()
        return super().weights() | {name: buffer for name, buffer in self.inner.named_buffers() if name in kept}

    def _run(self, tokens: Tensor) -> Any:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.contract.narrow_stream):
            return self.inner(input_ids=tokens, use_cache=False)

    def _take_over_attention(self) -> None:
        """Dropout goes too, as in the bodies: candidates then differ in their rounding alone."""
        contract = self.contract
        for module in list(self.inner.modules()):
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            elif getattr(module, "is_causal", False):
                kind, backend = contract.precision.attention, contract.attention_backend
                setattr(module, _CORE, CausalAttention(kind, backend, contract.model.head_dim, contract.device))

    def _check_matches(self, sites: set[str], weights: Mapping[str, Tensor]) -> None:
        odd = sites ^ {site.name for site in self.contract.sites} or self.weights().keys() - weights.keys()
        if odd:
            raise InputError(
                f"transformers {transformers.__version__} lays this model out in another way than the version that "
                f"began the run, at {min(odd)}. Install that version."
            )
