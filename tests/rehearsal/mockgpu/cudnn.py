"""cuDNN cannot run on the mock, so its attention only allocates its results. PyTorch still decides when to use it."""

import warnings

import torch

from mockgpu.counters import count_library_call

_aten = torch.library.Library("aten", "IMPL")


def install():
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        _aten.impl("_scaled_dot_product_cudnn_attention", _forward, "CUDA")
        _aten.impl("_scaled_dot_product_cudnn_attention_backward", _backward, "CUDA")


def _forward(q, k, *_, **__):
    count_library_call()
    log_sum = q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
    seed = q.new_empty((), dtype=torch.int64)
    offset = torch.empty_like(seed)
    return torch.empty_like(q), log_sum, None, None, q.shape[2], k.shape[2], seed, offset, None


def _backward(grad, q, k, v, *_, **__):
    count_library_call()
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
