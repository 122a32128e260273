"""AdamW on narrow state, in one pass: the twin of `quant.moments.adamw`."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowcast.backends.cuda.cast import INFINITY_BITS, magnitude_bits, scale_for
from narrowcast.backends.cuda.launch import launch, tiles
from narrowcast.backends.cuda.rounding import clamped, noise_at, round_to_grid
from narrowcast.formats import E4M3
from narrowcast.quant import moments, noise

_ROWS = 4
_STRIDE, _LARGEST, _MIN_NORMAL = tl.constexpr(noise.STRIDE), tl.constexpr(E4M3.max), tl.constexpr(E4M3.min_normal)
_LEAST = tl.constexpr(moments.LEAST_ELEMENT)


@triton.jit
def _read(data: tl.tensor, scale: tl.tensor, inside: tl.tensor, in_rows: tl.tensor) -> tl.tensor:
    """E4M3 goes by way of FP16's bits, as in `quant.packing`, so that a GPU without FP8 can run this too."""
    stored = tl.load(data, inside, other=0)
    if scale is not None:
        bits = (((stored.to(tl.int32) & 0x80) << 8) | ((stored.to(tl.int32) & 0x7F) << 7)).to(tl.uint16)
        stored = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256 * tl.load(scale, in_rows, other=0.0)
    return stored.to(tl.float32)


@triton.jit
def _write(
    values: tl.tensor, random: tl.tensor, data: tl.tensor, scale: tl.tensor, inside: tl.tensor, in_rows: tl.tensor,
    LEAST: tl.constexpr,
) -> None:  # fmt: skip
    if scale is not None:
        amax = tl.max(tl.where(inside, magnitude_bits(values), 0), axis=1)[:, None]
        own = scale_for(amax, _LARGEST)
        tl.store(scale, tl.where(amax < INFINITY_BITS, own, float("nan")), in_rows)
        elements = round_to_grid(clamped(values * tl.div_rn(1.0, own), LEAST, _LARGEST), random, 3, _MIN_NORMAL)
        bits = (elements * (1 / 256)).to(tl.float16).to(tl.uint16, bitcast=True)
        tl.store(data, (((bits >> 8) & 0x80) | ((bits >> 7) & 0x7F)).to(tl.uint8), inside)
    elif data.dtype.element_ty == tl.bfloat16:
        upper = (values.to(tl.int32, bitcast=True) + random + 2**15) >> 16
        upper = tl.where(magnitude_bits(values) > INFINITY_BITS, 0x7FC0, upper)
        tl.store(data, upper.to(tl.int16).to(tl.bfloat16, bitcast=True), inside)
    else:
        tl.store(data, values, inside)


@triton.jit(do_not_specialize=["key0", "key1"])
def adamw_kernel(
    weight: tl.tensor, first: tl.tensor, second: tl.tensor, first_scale: tl.tensor, second_scale: tl.tensor,
    grad: tl.tensor, number: tl.tensor, grad_scale: tl.tensor, found_inf: tl.tensor, height: tl.tensor,
    width: tl.tensor, key0: tl.tensor, key1: tl.tensor, lr: tl.tensor, kept: tl.tensor, eps: tl.tensor,
    rate1: tl.tensor, rate2: tl.tensor, log_beta1: tl.tensor, log_beta2: tl.tensor,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of a program's tile is one block of moments. A rate is 1 - β, and `kept` is what weight decay leaves."""
    if found_inf is not None:  # noqa: SIM102 (this one is decided when compiling, and the next when running)
        if tl.load(found_inf) != 0:
            return
    across = tl.cdiv(width, BLOCK)
    blocks = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, columns = blocks // across, blocks % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    in_rows, at = rows < height, rows * width + columns
    inside = in_rows & (columns < width)
    if first_scale is not None:
        first_scale, second_scale = first_scale + blocks, second_scale + blocks

    g = tl.load(grad + at, inside, other=0.0).to(tl.float32)
    if grad_scale is not None:
        g /= tl.load(grad_scale)
    m, v = _read(first + at, first_scale, inside, in_rows), _read(second + at, second_scale, inside, in_rows)
    v = v if second_scale is None else v * v
    m, v = m + rate1 * (g - m), v + rate2 * (g * g - v)
    step = tl.load(number)
    denominator = (tl.sqrt_rn(v / (1 - tl.exp2(step * log_beta2))) + eps) * (1 - tl.exp2(step * log_beta1))
    stepped = tl.load(weight + at, inside, other=0.0).to(tl.float32) * kept - lr * m / denominator

    key0, key1 = key0 + step.to(tl.int32) * _STRIDE, key1 + step.to(tl.int32) * _STRIDE
    v = v if second_scale is None else tl.sqrt_rn(v)
    _write(stepped, noise_at(at, key0, key1, 0), weight + at, None, inside, in_rows, None)
    _write(m, noise_at(at, key0, key1, 1), first + at, first_scale, inside, in_rows, -_LARGEST)
    _write(v, noise_at(at, key0, key1, 2), second + at, second_scale, inside, in_rows, _LEAST)


def fused_adamw(
    weight: Tensor, grad: Tensor, first: moments.Moment, second: moments.Moment, step: moments.Step
) -> None:
    if not all(x is None or x.is_contiguous() for x in (weight, first.data, second.data, first.scale, second.scale)):
        moments.adamw(weight, grad, first, second, step)
        return
    width = weight.numel() if first.scale is None else weight.shape[-1]
    height, betas = weight.numel() // max(width, 1), (step.beta1, step.beta2)
    stored = (m.data if m.scale is None else m.data.view(torch.uint8) for m in (first, second))
    launch(
        adamw_kernel, (tiles(height * tiles(width, moments.BLOCK), _ROWS),),
        weight, *stored, first.scale, second.scale, grad.contiguous(), step.number, step.grad_scale, step.found_inf,
        height, width, *step.key, step.lr, 1.0 - step.lr * step.weight_decay, float(step.eps),
        *(1.0 - beta for beta in betas), *(math.log2(max(beta, 1e-30)) for beta in betas),
        BLOCK=moments.BLOCK, ROWS=_ROWS, num_warps=4,
    )  # fmt: skip
