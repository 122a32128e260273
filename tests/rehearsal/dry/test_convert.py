"""A converted model under its user's own torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import narrowcast as nc


@pytest.mark.parametrize("recipe", ["bf16", "fp8_delayed"])
@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1)])
def test_new_lengths_compile_nothing_new(recipe, dynamic, graphs):
    torch.compiler.reset()
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)).cuda()
    precision = nc.convert(model, recipe)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=dynamic)
    for length in (48, 80, 112, 144):
        compiled(torch.randn(length, 64, device="cuda", requires_grad=True)).sum().backward()
    assert counter.frame_count == graphs
    assert [sum(calls.values()) for calls in precision.calls()["0"].values()] == [4, 4, 4]
