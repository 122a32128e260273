"""RMSNorm and SwiGLU that keep block-scaled FP8 for backward. Their forward passes are not rounded."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.backends.select import stash_backend
from narrowcast.hardware import Device
from narrowcast.nn.tally import Tally
from narrowcast.opaque import function_output
from narrowcast.quant.quantized import Quantized
from narrowcast.recipes import STASH_CAST


class Stash:
    """Narrows what one module saves, and counts that it did."""

    def __init__(self, backend: str, device: Device) -> None:
        self.backend, self.tally = stash_backend(backend, device), Tally()

    def keep(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        q, _ = self.backend.quantize(x.flatten(0, -2), STASH_CAST, None, True, False)
        assert q is not None
        q = q.packed()
        self.tally.add(f"fp{8 * q.data.element_size()}")
        return q.data, q.scale

    def restore(self, data: Tensor, scale: Tensor, like: Tensor) -> Tensor:
        """In FP32, with the shape of `like`."""
        q = Quantized(data, scale, STASH_CAST, (like.shape[:-1].numel(), like.shape[-1]))
        return self.backend.restore(q, torch.float32).reshape(like.shape)


def rms_norm(x: Tensor, gain: Tensor, eps: float, stash: Stash | None) -> Tensor:
    return _normed(x, gain, eps) if stash is None or not torch.is_grad_enabled() else _Norm.apply(x, gain, eps, stash)


def swiglu(gate: Tensor, up: Tensor, stash: Stash | None) -> Tensor:
    return F.silu(gate) * up if stash is None or not torch.is_grad_enabled() else _SwiGlu.apply(gate, up, stash)


def _normed(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    # The fused kernel wants one dtype for both, and works in FP32 inside.
    return F.rms_norm(x, gain.shape, gain.to(x.dtype), eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, stash: Stash) -> Tensor:
        ctx.save_for_backward(*stash.keep(x), gain)
        ctx.eps, ctx.stash = eps, stash
        return function_output(_normed(x, gain, eps))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, scale, gain = ctx.saved_tensors
        x = ctx.stash.restore(data, scale, grad)
        inverse_rms = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
        unit, through_gain = x * inverse_rms, grad * gain
        dx = (through_gain - unit * (through_gain * unit).mean(-1, keepdim=True)) * inverse_rms
        return dx.to(grad.dtype), (grad * unit).flatten(0, -2).sum(0), None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, stash: Stash) -> Tensor:
        ctx.save_for_backward(*stash.keep(gate), *stash.keep(up))
        ctx.stash = stash
        return function_output(F.silu(gate) * up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate_data, gate_scale, up_data, up_scale = ctx.saved_tensors
        gate, up = ctx.stash.restore(gate_data, gate_scale, grad), ctx.stash.restore(up_data, up_scale, grad)
        sigmoid = gate.sigmoid()
        silu = gate * sigmoid
        return (grad * up * (sigmoid + silu * (1 - sigmoid))).to(grad.dtype), (grad * silu).to(grad.dtype), None
