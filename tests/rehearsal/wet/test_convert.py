"""`convert` on each generation of GPU. PyTorch asks a device what it is only once, so each has a process of its own."""

import copy
import json
import subprocess
import sys

import launch
import pytest
import torch
from torch import nn

import narrowcast as nc

FP8 = ["fp8", "fp8_delayed", "fp8_rowwise", "fp8_blockwise"]
MICROSCALED = ["mxfp8", "mxfp4", "nvfp4"]
NATIVE = {80: [], 89: FP8, 90: FP8, 100: FP8 + MICROSCALED, 120: FP8 + MICROSCALED}
TOLERANCE = 0.01
"""Above BF16's rounding, and below what a skipped FP8 cast would change."""


def both_passes(model, recipe, x, grad):
    """The backend that ran, and the output with every gradient."""
    conversion = nc.convert(model, recipe, seed=0, rules={"*": recipe})
    x = x.clone().requires_grad_()
    out = model(x)
    out.backward(grad)
    labels = {label for matmuls in conversion.calls().values() for seen in matmuls.values() for label in seen}
    return sorted({label.split()[0] for label in labels}), [out.detach(), x.grad, *(p.grad for p in model.parameters())]


def compare(recipe):
    """Sizes that are no multiple of any tile, so that the padding is tried too."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(136, 72)).bfloat16()
    x = torch.randn(200, 136).bfloat16()
    grad = torch.randn(200, 72).bfloat16()
    backends, found = both_passes(copy.deepcopy(model).cuda(), recipe, x.cuda(), grad.cuda())
    _, expected = both_passes(model.float(), recipe, x.float(), grad.float())
    errors = [float((a.cpu() - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]
    return {"backends": backends, "errors": errors}


@pytest.mark.parametrize("sm", NATIVE)
def test_each_recipe_runs_natively_where_it_should_and_agrees_with_the_cpu(sm):
    environment = launch.environment(dry=False, sm=sm, torch=torch.__version__.partition("+")[0])
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    for recipe in FP8 + MICROSCALED:
        assert results[recipe]["backends"] == ["native" if recipe in NATIVE[sm] else "emulated"], recipe
        assert all(error < TOLERANCE for error in results[recipe]["errors"]), (recipe, results[recipe])


if __name__ == "__main__":
    print(json.dumps({recipe: compare(recipe) for recipe in FP8 + MICROSCALED}))
