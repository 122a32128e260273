"""A kernel that works a formula out gives the bytes that it would for the formula's written values."""

import pytest
import torch
from support import small

from narrowcast.backends.cuda import fp4
from narrowcast.backends.formulas import Gated, GatedGrad, Normed, Rotated
from narrowcast.backends.select import linear_backend
from narrowcast.hardware import TARGETS
from narrowcast.measure.bench import traffic
from narrowcast.models.decoder import Decoder
from narrowcast.quant.scaling import Delayed
from narrowcast.recipes import RECIPES

RECIPE = RECIPES["fp8_delayed"]
FORMULAS = {
    "norm": lambda x: Normed(x, torch.randn(x.shape[1], device=x.device), 0.1),
    "swiglu": Gated,
    "swiglu's gradient": lambda x: GatedGrad(x, torch.randn_like(x[:, ::2])),
}


def share_that_differs(a, b):
    return (a.view(torch.uint8) != b.view(torch.uint8)).float().mean()


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("shape", [(1, 2), (70, 140), (128, 256)])
@pytest.mark.parametrize("frozen", [0.0, 0.004])
def test_a_fused_cast(native, name, shape, frozen):
    backend = linear_backend("native", RECIPE, native)
    formula = FORMULAS[name](torch.randn(shape[0], 2 * shape[1]).to(native.name, torch.bfloat16)[:, : shape[1]])
    histories = [Delayed(*torch.tensor([[frozen], [0.0]], device=native.name)) for _ in range(2)]
    fused = backend.quantize(formula, RECIPE.input.rows, histories[0], True, True)
    apart = backend.quantize(formula.values(), RECIPE.input.rows, histories[1], True, True)
    for found, expected in zip(fused, apart, strict=True):
        assert (found.shape, found.scale) == (expected.shape, expected.scale)
        assert share_that_differs(found.data, expected.data) < 1e-3  # a last bit of FP32 can tip a rounding
    assert share_that_differs(backend.evaluate(formula), formula.values()) < 1e-3
    assert histories[0].pending == histories[1].pending > 0


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_fused_cast_hides_no_nan_or_inf(native, name, bad):
    x, history = torch.randn(20, 40).to(native.name), Delayed(*torch.tensor([[0.01], [0.0]], device=native.name))
    x[7, 3] = bad
    backend = linear_backend("native", RECIPE, native)
    rows, _ = backend.quantize(FORMULAS[name](x), RECIPE.input.rows, history, True, False)
    assert not rows.dequantize()[7].isfinite().all()
    assert not history.pending.isfinite()


@pytest.mark.parametrize("head_dim", [64, 256])
def test_qk_norm_rope_and_packing(native, head_dim):
    x = torch.randn(2, 9, 5, head_dim).to(native.name, torch.bfloat16)[:, :, 1:4]
    gain, rotary = (torch.randn(shape).to(native.name) for shape in (head_dim, (2, 12, 1, head_dim // 2)))
    written = [Rotated(x, own, 0.1, rotary[:, :9]).values() for own in (gain, -gain)]
    fused = fp4.pack(x, x, gain, -gain, 0.1, rotary[:, :9], scaled=False)
    for found, wanted in zip(fused, fp4.pack(*written, scaled=False), strict=True):
        assert share_that_differs(found, wanted) < 1e-2


def test_the_scale_commit_takes_the_same_few_operations_at_any_depth():
    def kernels(layers):
        model = Decoder(small.contract(TARGETS["sm_90"].device, body="ai", layers=layers, cache_weights=False))
        model.precision.commit()  # which moves the histories to the device
        return traffic.count(lambda: model.precision.commit(torch.empty((), dtype=torch.bool, device="meta")))

    shallow, deep = kernels(1), kernels(40)
    assert 5 < len(shallow.kernels) == len(deep.kernels) <= 25
    assert deep.host_syncs == 0


def test_a_block_in_fp8_writes_no_wide_norm_swiglu_or_rotation():
    def kernels(**settings):
        model = Decoder(small.contract(TARGETS["sm_90"].device, body="ai", layers=1, **settings))
        x = torch.empty(2, 24, 48, dtype=torch.bfloat16, device="meta", requires_grad=True)
        return {k.name for k in traffic.count(lambda: model.blocks[0](x, model.rotary)[0].backward(x)).kernels}

    writers = {"norm", "write"}
    assert writers <= kernels(linear="bf16", attention="flash")
    assert not writers & kernels()
