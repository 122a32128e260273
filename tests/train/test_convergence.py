"""A short run on real text. benchmarks/convergence.py is the same gate at full length, over five seeds."""

import pytest
from support import small

GATE = 0.03


@pytest.fixture(scope="module")
def val_loss(corpus, tmp_path_factory):
    def train(**settings):
        size = {"steps": 200, "width": 64, "mlp": 128, "microbatch": 16, "sequence": 64, "holdout_tokens": 6000}
        out = tmp_path_factory.mktemp("run")
        return small.narrowcast(
            "train", *small.flags(corpus, lr=2e-3, warmup=0.3, **size, **settings), "--out", out, "--json"
        ).json["val_loss"]

    return train


def test_scaled_fp8_and_fp4_attention_pass_the_gate_that_naive_fp8_fails(val_loss):
    baseline = val_loss(profile="legacy_bf16")
    assert baseline < 2.7  # a model of single bytes' frequencies scores about 3.2
    assert val_loss(profile="hopper_fp8_packed_fp4") < baseline * (1 + GATE)
    assert val_loss(profile="hopper_fp8_packed_fp4", linear="fp8_naive") > baseline * (1 + GATE)
