"""The attention kernels that PyTorch can reach on a GPU: which of them take an input, and their passes one by one.

All tensors are [batch, sequence, heads, head_dim], and `k` and `v` may have fewer heads.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from torch.backends import cuda
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value
from torch.nn import attention
from torch.nn.attention import SDPBackend

BUILT_IN = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
"""Those that come with PyTorch, by name, the likeliest to be fastest first."""

_INSTALLED = {"flash3": ("FA3", (9,)), "flash4": ("FA4", (9, 10))}
"""Those that a user may install: PyTorch's name for each, and the major compute capabilities that it runs on."""
_aten = torch.ops.aten


def work_of(q: Tensor, k: Tensor) -> tuple[object, ...]:
    """What could change which kernel is fastest. A batch or length that compiled code leaves open is `any`."""
    sizes = [guard_scalar(size) if has_static_value(size) else "any" for size in q.shape[:2]]
    sizes += [guard_scalar(size) for size in (q.shape[2], *k.shape[2:])]
    return (*sizes, "deterministic") if torch.are_deterministic_algorithms_enabled() else tuple(sizes)


def vendors_for(q: Tensor, k: Tensor, dtype: torch.dtype, *, masked: bool) -> tuple[str, ...]:
    """The kernels that can run on a GPU's tensors of these shapes. `efficient` wants a key head for each query head."""
    length = 1 if k.shape[1] == 1 else 128  # no kernel asks more of the length than that
    return _vendors(q.device, dtype, guard_scalar(q.shape[3]), masked, length)


@torch.compiler.assume_constant_result
def _vendors(device: torch.device, dtype: torch.dtype, dim: int, masked: bool, length: int) -> tuple[str, ...]:
    modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
    return _ask_pytorch(device, dtype, dim, masked, length, *modes)


@cache
def _ask_pytorch(
    device: torch.device, dtype: torch.dtype, dim: int, masked: bool, length: int, learning: bool, deterministic: bool
) -> tuple[str, ...]:
    """PyTorch reads the last two from its own state. They are here to be part of the cache's key."""
    x = torch.empty(1, 1, length, dim, device=device, dtype=dtype, requires_grad=learning)
    mask = x.new_empty(1, 1, length, length) if masked else None
    inputs = cuda.SDPAParams(x, x, x, mask, 0.0, not masked, False)
    with attention.sdpa_kernel(list(BUILT_IN.values())):
        flash = cuda.can_use_flash_attention(inputs)
        able = {
            "cudnn": cuda.can_use_cudnn_attention(inputs),
            "flash2": flash,
            **{name: flash and dim % 8 == 0 and _is_installed(name, device) for name in _INSTALLED},
            "efficient": cuda.can_use_efficient_attention(inputs),
        }
    return tuple(name for name, can in able.items() if can)


@cache
def _is_installed(name: str, device: torch.device) -> bool:
    if torch.cuda.get_device_capability(device)[0] not in _INSTALLED[name][1]:
        return False
    try:
        with warnings.catch_warnings(action="ignore"), _behind_flash(name):  # PyTorch warns of the first override
            return True
    except Exception:  # a package built for another PyTorch can fail to import in any way
        return False


@contextmanager
def _behind_flash(name: str) -> Iterator[None]:
    """PyTorch reaches an installed kernel by putting it behind its flash operators, for the whole process."""
    before = attention.current_flash_attention_impl()
    if name not in _INSTALLED or before == _INSTALLED[name][0]:
        yield
        return
    try:
        attention.activate_flash_attention_impl(_INSTALLED[name][0])
        yield
    finally:
        if before is None:
            attention.restore_flash_attention_impl(_raise_warn=False)
        else:
            attention.activate_flash_attention_impl(before)


def vendor_forward(name: str, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Causal attention by cuDNN or a FlashAttention, and the softmax's statistics in that kernel's own layout."""
    inputs = [x.transpose(1, 2) for x in (q, k, v)]
    if name == "cudnn":
        out, log_sums, *_ = _aten._scaled_dot_product_cudnn_attention.default(*inputs, None, True, 0.0, True)
    else:
        with _behind_flash(name):
            out, log_sums, *_ = _aten._scaled_dot_product_flash_attention.default(*inputs, 0.0, True)
    return out.transpose(1, 2).contiguous(), log_sums


def vendor_backward(
    name: str, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = [*(x.transpose(1, 2) for x in (grad.contiguous(), q, k, v, out)), log_sums]
    seed = q.new_empty((), dtype=torch.int64)  # only dropout would read it
    causal = None, None, q.shape[1], k.shape[1], 0.0, True
    if name == "cudnn":
        grads = _aten._scaled_dot_product_cudnn_attention_backward.default(*inputs, seed, seed, None, *causal)
    else:
        with _behind_flash(name):
            grads = _aten._scaled_dot_product_flash_attention_backward.default(*inputs, *causal, seed, seed)
    q_grad, k_grad, v_grad = (x.transpose(1, 2).contiguous() for x in grads)
    return q_grad, k_grad, v_grad
