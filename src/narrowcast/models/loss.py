"""The output head and its cross-entropy, a few tokens at a time, so that all the logits never exist at once."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.models.projections import SiteGroup
from narrowcast.nn.linear import linear

# How many logits may exist at once: what stays near a CPU's caches, and what keeps a GPU's matmuls large.
LOGITS_ON_CPU, LOGITS_ON_GPU = 2**22, 2**26


def head_loss(head: SiteGroup, hidden: Tensor, targets: Tensor, compiled: bool, loss_scale: float = 1.0) -> Tensor:
    """The mean cross-entropy in nats, times `loss_scale`. hidden: [tokens, width]; targets: [tokens]."""
    rows = max(1, (LOGITS_ON_CPU if hidden.is_cpu else LOGITS_ON_GPU) // len(head.weight))
    summed = _compiled_sum() if compiled else _summed_loss

    def share(part: Tensor, weight: Tensor, wanted: Tensor) -> Tensor:
        return summed(linear(part, weight, None, head.binding, head.training), wanted) / (len(targets) / loss_scale)

    if torch.is_grad_enabled():
        return _GradientsInForward.apply(hidden, head.weight, targets, share, rows)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.stack([share(part, head.weight, wanted) for part, wanted in chunks]).sum()


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="sum")


@cache
def _compiled_sum() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(_summed_loss, fullgraph=True, dynamic=False)


class _GradientsInForward(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand. Recomputing them later would cost a fourth matmul."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, share: Callable[..., Tensor], rows: int
    ) -> Tensor:
        weight = weight.detach().requires_grad_()
        parts = [part.detach().requires_grad_() for part in hidden.split(rows)]
        losses = []
        for part, wanted in zip(parts, targets.split(rows), strict=True):
            with torch.enable_grad():
                loss = share(part, weight, wanted)
            loss.backward()
            losses.append(loss.detach())
        ctx.save_for_backward(torch.cat([part.grad for part in parts if part.grad is not None]), weight.grad)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * grad, weight_grad * grad, None, None, None
