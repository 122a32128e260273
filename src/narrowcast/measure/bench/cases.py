"""The work that is timed. Each function builds the candidates of one row, the baseline first."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from narrowcast.attentions import ATTENTIONS
from narrowcast.backends.select import linear_backend
from narrowcast.contract.contract import Contract
from narrowcast.contract.settings import Values
from narrowcast.hardware import Device, choose_backend
from narrowcast.measure.bench import peer
from narrowcast.measure.bench.timing import Candidates, Work
from narrowcast.measure.synthetic import synthetic_contract
from narrowcast.nn.attention import CausalAttention
from narrowcast.nn.convert import convert
from narrowcast.quant.rounding import DTYPE_NAMES
from narrowcast.quant.scaling import Delayed
from narrowcast.recipes import RECIPES
from narrowcast.train.state import TrainState

FP8_RECIPES = ("fp8", "fp8_delayed")


def _activations(device: Device, *shape: int) -> Tensor:
    dtype = torch.bfloat16 if device.is_gpu else torch.float32
    return torch.randn(shape, device=device.name, dtype=dtype, requires_grad=True)


def _both_passes(layer: Callable[..., Tensor], inputs: list[Tensor], weights: list[Tensor], grad: Tensor) -> Work:
    return lambda: torch.autograd.grad(layer(*inputs), [*inputs, *weights], grad)


def cast(device: Device, tokens: int, width: int) -> Candidates:
    """To FP8 in both orientations, against one copy in BF16."""
    x = _activations(device, tokens, width).detach()
    work: dict[str, Work] = {"bf16": partial(x.to, torch.bfloat16, copy=True)}
    for name in FP8_RECIPES:
        recipe = RECIPES[name]
        backend = linear_backend(choose_backend("auto", name, device.why_not_recipe(recipe))[0], recipe, device)
        history = Delayed(torch.full((1,), 0.02, device=x.device), torch.zeros(1, device=x.device))
        delayed = history if recipe.input.rows.scaling == "delayed" else None
        work[name] = partial(backend.quantize, x, recipe.input.rows, delayed, True, True)
    return work | ({peer.NAME: partial(peer.cast, x)} if peer.installed() else {})


def linear(device: Device, tokens: int, inputs: int, outputs: int, compiled: bool) -> Candidates:
    return _linears(device, (tokens, inputs, outputs), ("bf16", *FP8_RECIPES), peer.linear, compiled)


def recipes(device: Device, tokens: int, width: int) -> Candidates:
    """Those with a scale for each row or block. The peer is torchao's MXFP8."""
    blocked = [name for name, recipe in RECIPES.items() if recipe.input.rows.blocked]
    names = ("bf16" if device.is_gpu else "fp32", *blocked)
    return _linears(device, (tokens, width, width), names, peer.mxfp8_linear, compiled=False)


def _linears(
    device: Device,
    shape: tuple[int, int, int],
    names: tuple[str, ...],
    rival: Callable[[nn.Parameter, Device], nn.Module],
    compiled: bool,
) -> Candidates:
    """Forward and backward, with the weight cast on every pass. The inputs' own dtype gets PyTorch's layer."""
    tokens, inputs, outputs = shape
    x, grad = _activations(device, tokens, inputs), _activations(device, tokens, outputs).detach()
    weight = nn.Parameter(_activations(device, outputs, inputs).detach() * inputs**-0.5)
    layers: dict[str, nn.Module] = {}
    for name in names:
        layers[name] = layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        layer.weight = weight
        if name != DTYPE_NAMES[x.dtype]:
            precision = convert(layer, name)
            _both_passes(layer, [x], [weight], grad)()
            precision.commit()  # so that the delayed scales have a history
    if peer.installed():
        layers[peer.NAME] = rival(weight, device)
    prepare = partial(torch.compile, dynamic=False) if compiled else lambda layer: layer
    return {name: _both_passes(prepare(layer), [x], [weight], grad) for name, layer in layers.items()}


def attention_kinds(contract: Contract) -> list[str]:
    return [
        name
        for name, kind in ATTENTIONS.items()
        if contract.model.head_dim in (kind.head_dims or [contract.model.head_dim])
    ]


def attention(contract: Contract) -> Candidates:
    """Forward and backward at a body's shape, packing included."""
    shape, device = contract.model, contract.device
    tokens = (contract.schedule.microbatch, contract.schedule.sequence)
    heads = (shape.heads, shape.heads, shape.kv_heads, shape.kv_heads)
    grad, *qkv = (_activations(device, *tokens, count, shape.head_dim) for count in heads)
    work = {}
    for name in attention_kinds(contract):
        backend, _ = choose_backend("auto", name, device.why_not_attention(ATTENTIONS[name]))
        work[name] = _both_passes(CausalAttention(name, backend, shape.head_dim, device), qkv, [], grad.detach())
    return work


def step(default: Contract) -> Candidates:
    variants: dict[str, Values] = {"bf16": {"linear": "bf16"}, "fp8_delayed": {"linear": "fp8_delayed"}}
    if default.precision.attention != "flash":
        variants[f"{default.precision.linear}+{default.precision.attention}"] = {
            "attention": default.precision.attention
        }
    if peer.installed() and not default.model.experts:
        variants[peer.NAME] = {"linear": "bf16", "cache_weights": False}
    return _steps(default, variants)


def graphs(default: Contract) -> Candidates:
    return _steps(default, {"bf16": {"linear": "bf16"}, "bf16+cuda_graphs": {"linear": "bf16", "cuda_graphs": True}})


def _steps(default: Contract, variants: dict[str, Values]) -> Candidates:
    """A whole optimizer step on random tokens. The candidates share one set of weights and moments, to fit one GPU."""
    shape = (default.schedule.microbatch, default.schedule.sequence + 1)
    batch = np.random.default_rng(0).integers(default.model.vocab, size=shape)
    # With a learning rate of 0 the optimizer does all its work, and no candidate's cached weights go stale.
    common = {"body": default.body, "size": default.size, "attention": "flash", "lr": 0}
    states: dict[str, TrainState] = {}
    for name, settings in variants.items():
        states[name] = state = TrainState(synthetic_contract(common | settings, default.device))
        for own, shared in zip(state.parameters, states["bf16"].parameters, strict=True):
            own.data, state.optimizer.state[own] = shared.data, states["bf16"].optimizer.state[shared]
        if name == peer.NAME:
            peer.adopt(state.model, default.device)
    return {name: partial(state.step, [batch]) for name, state in states.items()}
