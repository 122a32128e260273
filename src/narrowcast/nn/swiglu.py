"""SwiGLU: between its two linear layers, whose casts then work it out, or by itself."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.backends.formulas import Formula, Gated, GatedGrad
from narrowcast.nn.deferred import Activation, parts, source_of
from narrowcast.nn.linear import Matmuls
from narrowcast.nn.precision import Bound
from narrowcast.nn.stash import Stash
from narrowcast.opaque import function_output


def gated_mlp(x: Activation, gate_up: Bound, down: Bound, training: bool, ends: Tensor | None, stash: Stash) -> Tensor:
    """down(SwiGLU(gate_up(x))). It is one node of autograd's graph, since an edge can only carry a wide gradient."""
    x, formula = parts(x)
    tokens = x.reshape(-1, x.shape[-1])
    first = Matmuls(gate_up.binding, tokens, x.requires_grad, gate_up.weight, training)
    second = Matmuls(down.binding, tokens, True, down.weight, training)
    return _GatedMlp.apply(tokens, formula, gate_up.weight, down.weight, ends, first, second, stash).view(x.shape)


def swiglu(gate_up: Tensor, stash: Stash) -> Tensor:
    """Of gate and up, side by side along the last axis."""
    return _SwiGlu.apply(gate_up.flatten(0, -2), stash, torch.is_grad_enabled()).view(*gate_up.shape[:-1], -1)


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        formula: Formula | None,
        first_weight: Tensor,
        second_weight: Tensor,
        ends: Tensor | None,
        first: Matmuls,
        second: Matmuls,
        stash: Stash,
    ) -> Tensor:
        gate_up, first_saved = first.forward(source_of(x, formula), first_weight, None, ends)
        out, second_saved = second.forward(Gated(gate_up), second_weight, None, ends)
        ctx.save_for_backward(*stash.keep(gate_up, second.wants_dx), *first_saved, *second_saved)
        ctx.first, ctx.second, ctx.stash, ctx.shape = first, second, stash, tuple(gate_up.shape)
        return function_output(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, scale, *saved = ctx.saved_tensors
        hidden_grad, second_dw = ctx.second.backward(grad, saved[len(saved) // 2 :])
        gate_up = ctx.stash.restore(data, scale, ctx.shape, grad.dtype)
        dx, first_dw = ctx.first.backward(GatedGrad(gate_up, hidden_grad), saved[: len(saved) // 2])
        return dx, None, first_dw, second_dw, None, None, None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, stash: Stash, recording: bool) -> Tensor:
        ctx.save_for_backward(*stash.keep(gate_up, recording))
        ctx.stash, ctx.shape = stash, tuple(gate_up.shape)
        return function_output(stash.backend.evaluate(Gated(gate_up)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate_up = ctx.stash.restore(*ctx.saved_tensors, ctx.shape, grad.dtype)
        return ctx.stash.backend.evaluate(GatedGrad(gate_up, grad)), None, None
