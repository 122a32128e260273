"""Attention in a wide format, by a kernel that keeps nothing quadratic: PyTorch's fallback is switched off."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.attention import sdpa_kernel

from narrowcast.backends.choices import choose
from narrowcast.backends.chunked_attention import chunked_attention
from narrowcast.backends.vendor_attention import BUILT_IN, vendor_backward, vendor_forward, vendors_for, work_of
from narrowcast.opaque import function_output, opaque

_WIDEST_FUSED = 256
"""Above this head_dim PyTorch has only its memory-efficient kernel, which is slow there."""


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Causal, or under `mask`. All are [batch, sequence, heads, head_dim]; `k` and `v` may have fewer heads."""
    if q.is_cuda and torch.is_autocast_enabled("cuda"):  # as PyTorch would, but before the kernel is chosen
        q, k, v = (x.to(torch.get_autocast_dtype("cuda")) for x in (q, k, v))
    work = (str(q.dtype).removeprefix("torch."), "causal" if mask is None else "masked", *work_of(q, k))
    name = choose("attention flash", work, {name: name for name in _candidates(q, k, mask)})
    if name == "chunked":
        return chunked_attention(q, k, v)
    if name not in (*BUILT_IN, "pytorch"):
        return _Installed.apply(name, q, k, v)

    share = int(guard_scalar(q.shape[2] // k.shape[2]))
    if share > 1 and q.is_cuda and (name == "efficient" or mask is not None):
        k = k.repeat_interleave(share, dim=2)
        v = v.repeat_interleave(share, dim=2)
        share = 1
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(list(BUILT_IN.values()) if name == "pytorch" else [BUILT_IN[name]]):
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=share > 1)
    return out.transpose(1, 2)


def _candidates(q: Tensor, k: Tensor, mask: Tensor | None) -> list[str]:
    """`pytorch` leaves the choice to PyTorch, which says why if it has no kernel."""
    square = mask is None and q.shape[1] == k.shape[1]
    wide = q.shape[3] > _WIDEST_FUSED
    if not q.is_cuda:
        return ["chunked" if q.is_meta and square and wide else "pytorch"]
    names = list(vendors_for(q, k, q.dtype, masked=mask is not None))
    if not torch.is_grad_enabled():  # cuDNN plans anew for each length, which generation would pay for at every token
        names = [name for name in names if name != "cudnn"]
    if not square:  # the others would not agree with PyTorch on where the diagonal is
        return [name for name in names if name == "efficient" or (name == "cudnn" and mask is not None)] or ["pytorch"]
    return ["chunked", *names] if wide else [*names, "chunked"]


_forward = opaque("installed_attention")(vendor_forward)
_backward = opaque("installed_attention_backward")(vendor_backward)


class _Installed(torch.autograd.Function):
    """FlashAttention-3 or 4, which must be put in place for each pass, in compiled code too."""

    @staticmethod
    def forward(ctx: Any, name: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, log_sums = _forward(name, q, k, v)
        ctx.kernel = name
        ctx.save_for_backward(q, k, v, out, log_sums)
        return function_output(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx.kernel, grad, *ctx.saved_tensors)
