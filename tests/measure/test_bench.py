"""The benchmark's machinery. Speeds themselves are never asserted here."""

from types import SimpleNamespace

import pytest
import torch
from support import small

from narrowcast.measure.bench import cases, suite, timing
from narrowcast.measure.synthetic import synthetic_contract


def test_interleaving_finds_a_ratio_under_a_clock_that_drifts(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def costing(seconds):
        return lambda: setattr(clock, "now", clock.now + seconds * (1 + clock.now))

    baseline, faster = timing.interleave({"a": costing(0.026), "b": costing(0.020)}, torch.device("cpu"))
    assert baseline.speedup == 1
    assert faster.low <= faster.speedup == pytest.approx(1.3, rel=0.02)


@pytest.fixture
def _shrunk(monkeypatch):
    monkeypatch.setattr(suite, "WIDTHS", (32,))
    monkeypatch.setattr(suite, "RECIPES_ON_CPU", (64, 32))
    monkeypatch.setattr(timing, "_ROW_SECONDS", 0)
    for module in (suite, cases):
        monkeypatch.setattr(module, "synthetic_contract", lambda s, d: synthetic_contract(small.SMALL | s, d))


@pytest.mark.usefixtures("_shrunk")
def test_every_section_runs_beside_torchao():
    done = small.narrowcast("bench", "--device", "cpu", "--json")
    rows = {(row["section"], row["name"]): [c["name"] for c in row["candidates"]] for row in done.json["rows"]}
    assert (done.status, done.json["fp8_backend"]) == (0, "emulated")
    assert (
        rows["cast", "128×32"]
        == rows["linear", "32×32, 128 tokens, eager"]
        == ["bf16", "fp8", "fp8_delayed", "torchao"]
    )
    assert rows["recipes", "32×32, 64 tokens, eager"][::3] == ["fp32", "mxfp8", "nvfp4"]
    assert rows["recipes", "32×32, 64 tokens, eager"][-1] == "torchao"
    assert rows["attention", "edge tiny"] == ["flash", "packed_fp4"]
    assert rows["step", "ai tiny"] == ["bf16", "fp8_delayed", "fp8_delayed+packed_fp4", "torchao"]
    assert rows["step", "moe tiny"] == ["bf16", "fp8_delayed"]


def test_rows_past_the_time_limit_are_named():
    done = small.narrowcast("bench", "--device", "cpu", "--body", "ai", "--minutes", 0)
    assert "step ai tiny: skipped for lack of time" in done.out
