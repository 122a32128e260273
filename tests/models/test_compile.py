"""Blocks compile whole, once, however the scales move."""

from functools import partial

import pytest
import torch
from support import small
from torch._dynamo.utils import counters

from narrowcast.models import loss
from narrowcast.train.state import TrainState


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    counters.clear()
    loss._compiled_sum.cache_clear()


def losses(device, steps=3, **settings):
    state = TrainState(small.contract(device, **settings))
    found = [state.step([small.batch(0)]).loss]
    with torch._dynamo.config.patch(error_on_recompile=True):
        found += [state.step([small.batch(step), small.batch(9)]).loss for step in range(1, steps)]
        return [*found, state.evaluate([(small.batch(5, windows=1), True)])]


@pytest.mark.parametrize(("body", "recompute"), [("swift", False), ("ai", True), ("moe", False)])
def test_all_blocks_share_one_graph(either, body, recompute, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    settings = {"body": body, "recompute": recompute, "steps": 2, "experts": 3 * (body == "moe")}
    assert losses(either, compile=True, **settings) == pytest.approx(losses(either, **settings), rel=1e-3)
    assert counters["stats"]["unique_graphs"] == 2  # the block, and the loss
    assert not counters["graph_break"]


def test_so_do_experts_in_fp4_with_narrow_activations(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    settings = {"body": "moe", "linear": "nvfp4+no_wide_blocks", "activations": "fp8", "recompute": True, "steps": 2}
    assert losses(None, compile=True, **settings) == pytest.approx(losses(None, **settings), rel=1e-3)
    assert counters["stats"]["unique_graphs"] == 2
    assert not counters["graph_break"]


def test_inductor_trains_as_eager_mode_does():
    settings = {"body": "ai", "rules": {"*.mlp.*": "nvfp4", "*.o_proj": "mxfp6"}, "activations": "fp8"}
    assert losses(None, compile=True, **settings) == pytest.approx(losses(None, **settings), rel=2e-3)
