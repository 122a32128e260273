"""PyTorch's fused attention, with its quadratic fallback switched off."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# Fastest first. Where none of them applies, PyTorch raises an error instead of taking the math kernel.
_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_FLASH_HEAD_DIM = 256


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Causal, or under `mask`. All are [batch, sequence, heads, head_dim]; `k` and `v` may have fewer heads."""
    share = q.shape[2] // k.shape[2]
    if share > 1 and q.is_cuda and (q.shape[-1] > _FLASH_HEAD_DIM or q.dtype == torch.float32 or mask is not None):
        # Only the memory-efficient kernel takes these, and it wants a key head for each query head.
        k, v, share = k.repeat_interleave(share, dim=2), v.repeat_interleave(share, dim=2), 1
    # cuDNN plans anew for each length, which generation would pay for at every token.
    with sdpa_kernel(_KERNELS if torch.is_grad_enabled() else _KERNELS[1:], set_priority=True):
        out = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, is_causal=mask is None, enable_gqa=share > 1
        )
    return out.transpose(1, 2)
