import dataclasses

import pytest
import torch
from support import small

from narrowcast.contract.bodies import BODIES
from narrowcast.contract.memory import check_fits, estimate_memory
from narrowcast.hardware import TARGETS
from narrowcast.measure.synthetic import synthetic_contract
from narrowcast.train import launch
from narrowcast.train.state import TrainState


@pytest.mark.parametrize("body", BODIES)
def test_the_estimate_is_a_floor_within_reach_of_the_bytes_really_held(body):
    contract = small.contract(body=body, microbatch=16, sequence=128)
    state, saved = TrainState(contract), {}

    def keep(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        state.model._hidden(torch.from_numpy(small.batch(0, 16, 127)))
    assert 0.4 < estimate_memory(contract).activations / sum(map(len, saved.values())) <= 1
    state.step([small.batch(0)])
    weights, *moments = (
        sum(x.nbytes for x in state.tensors(part).values()) for part in ("model", "exp_avg", "exp_avg_sq")
    )
    assert estimate_memory(contract).state == 2 * weights + sum(moments)  # the gradients are as large as the weights


@pytest.mark.parametrize("body", BODIES)
def test_each_base_body_is_let_onto_an_80_gb_gpu(body):
    contract = synthetic_contract({"body": body}, dataclasses.replace(TARGETS["sm_90"].device, memory=80 * 10**9))
    check_fits(contract)
    assert contract.size == "base"


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"width": 2**17, "mlp": 2**20}, "Use a smaller model"),
        ({"microbatch": 10**6, "sequence": 10**4}, "Lower --microbatch"),
        ({"memory_gb": 0.001}, "Use a smaller model"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_its_corpus_is_read(settings, advice, corpus, tmp_path, monkeypatch):
    monkeypatch.delattr(launch, "open_corpus")
    done = small.train(corpus, tmp_path / "run", **settings)
    assert done.status == 2
    assert "GB of memory, by estimate" in done.err
    assert advice in done.err
