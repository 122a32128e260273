"""The linear layer: three matmuls, each of two quantized operands."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.errors import InputError
from narrowcast.nn.binding import Binding
from narrowcast.opaque import function_output
from narrowcast.quant.quantized import Quantized


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, binding: Binding, training: bool, ends: Tensor | None = None
) -> Tensor:
    """x [..., in] × weight [out, in]ᵀ + bias; or, given each expert's last row in `ends`, weight [experts, out, in]."""
    if x.ndim == 0 or x.shape[-1] != weight.shape[-1]:
        raise InputError(f"{binding.sites[0].name} takes {weight.shape[-1]} features, not a shape of {tuple(x.shape)}.")
    autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
    tokens = x.reshape(-1, x.shape[-1])
    out = _Linear.apply(tokens, weight, bias, ends, binding, dtype, torch.is_grad_enabled(), training)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], weight.shape[-2])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ends: Tensor | None,
        binding: Binding,
        dtype: torch.dtype,
        recording: bool,
        training: bool,
    ) -> Tensor:
        learning = recording and training
        wants_dx, wants_dw = recording and ctx.needs_input_grad[0], recording and ctx.needs_input_grad[1]
        x_rows, x_columns = binding.quantize("input", x, True, wants_dw, learning)
        w_rows, w_columns = binding.quantize_weight(weight, wants_dx, learning)
        assert x_rows is not None and w_rows is not None

        # Only the transposes are kept: x in its narrow form, and not at all if the weight is frozen.
        regathered = binding.sharded and binding.stored is None and wants_dx
        ctx.save_for_backward(*_tensors(x_columns), *_tensors(w_columns), weight if regathered else None, ends)
        ctx.binding, ctx.learning, ctx.dtypes = binding, learning, (x.dtype, weight.dtype)
        ctx.wants_dx, ctx.wants_dw = wants_dx, wants_dw
        ctx.x_shape, ctx.w_shape = tuple(x.mT.shape), tuple(weight.mT.shape)
        ctx.bias_dtype = bias.dtype if bias is not None and ctx.needs_input_grad[2] else None
        return function_output(binding.multiply("output", x_rows, w_rows, dtype, ends, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InputError("A converted layer has no second derivative: use a backward pass without create_graph.")
        binding, (x_dtype, w_dtype) = ctx.binding, ctx.dtypes
        x_data, x_scale, x_outer, w_data, w_scale, w_outer, weight, ends = ctx.saved_tensors
        dx = dw = None
        if ctx.wants_dx or ctx.wants_dw:
            g_rows, g_columns = binding.quantize("grad", grad, ctx.wants_dx, ctx.wants_dw, ctx.learning)
        if ctx.wants_dx and ctx.wants_dw:
            g_rows, g_columns = binding.backend.share(g_rows, g_columns)
        if ctx.wants_dx:
            if w_data is None:
                w_columns = binding.late_columns(weight)
            else:
                w_columns = Quantized(w_data, w_scale, binding.recipe.weight.columns, ctx.w_shape, None, w_outer)
            dx = binding.multiply("input_grad", g_rows, w_columns, x_dtype, ends)
        if ctx.wants_dw:
            x_columns = Quantized(x_data, x_scale, binding.recipe.input.columns, ctx.x_shape, None, x_outer)
            dw = binding.multiply("weight_grad", g_columns, x_columns, w_dtype, ends)
        dbias = None if ctx.bias_dtype is None else grad.sum(0, dtype=ctx.bias_dtype)
        return dx, dw, dbias, None, None, None, None, None


def _tensors(q: Quantized | None) -> tuple[Tensor | None, ...]:
    return (None, None, None) if q is None else q.packed().tensors
