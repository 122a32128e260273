"""Whole runs with values: graphs, resuming and ranks must not change what a run computes."""

import pytest
from mockgpu.counters import counts
from support import small

SETTINGS = {"device": "cuda", "compile": False, "layers": 1, "steps": 3, "holdout_tokens": 50, "health_every": 0}


def train(corpus, out, *options, **settings):
    done = small.train(corpus, out, *options, **SETTINGS | settings)
    assert done.status == 0, done.err
    return out


def curve(run):
    return [line[key] for line in small.metrics(run) for key in ("loss", "grad_norm")]


@pytest.mark.parametrize("body", ["swift", "edge", "ai", "moe"])
def test_a_graphed_run_that_is_resumed_computes_what_a_plain_one_does(body, corpus, tmp_path):
    settings = {"body": body} | ({"linear": "fp8_delayed", "accumulation": [1, 2]} if body == "swift" else {})
    plain = train(corpus, tmp_path / "plain", cuda_graphs=False, **settings)
    before = counts()
    graphed = train(corpus, tmp_path / "graphed", "--stop-after", 2, cuda_graphs=True, **settings)
    assert small.resume(graphed).json["finished"]
    assert (counts() - before).replays >= 3
    assert small.results(graphed) == small.results(plain)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_compute_what_one_does_with_two_microbatches(strategy, corpus, tmp_path):
    narrow = {"body": "swift", "linear": "fp8_delayed"}
    alone = train(corpus, tmp_path / "alone", accumulation=2, **narrow)
    ranks = train(corpus, tmp_path / "ranks", nproc=2, strategy=strategy, **narrow)
    assert curve(ranks) == pytest.approx(curve(alone), rel=1e-3)
