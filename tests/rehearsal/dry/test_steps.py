"""What a compiled step at base size asks of the device, once it has warmed up."""

import pytest
import torch
from steps import Stepper

from narrowcast.contract.memory import estimate_memory

BF16 = {"linear": "bf16", "attention": "flash"}

# The most launches that a step may make: kernels, cuBLAS's and cuDNN's calls, copies and replays.
BUDGETS = {
    "swift": (360, {"body": "swift", "cuda_graphs": False}),
    "edge": (497, {"body": "edge", "cuda_graphs": False}),
    "ai": (819, {"body": "ai", "cuda_graphs": False}),
    "moe": (1869, {"body": "moe", "cuda_graphs": False}),
    "ai in BF16": (758, {"body": "ai", "cuda_graphs": False} | BF16),
    "swift graphed": (69, {"body": "swift", "cuda_graphs": True}),
    "edge graphed": (90, {"body": "edge", "cuda_graphs": True}),
    "ai graphed": (233, {"body": "ai", "cuda_graphs": True}),
    "moe graphed": (249, {"body": "moe", "cuda_graphs": True}),
}


def check_calls(cost, budget):
    assert cost.compilations == 0, "it compiled again"
    assert cost.calls.syncs == 1, "it should wait only to read its metrics"
    assert cost.calls.launches <= budget, f"too many launches: {cost.calls}"


def check_memory(cost, contract):
    assert estimate_memory(contract).total == pytest.approx(cost.peak_bytes, rel=0.05), "the estimate is off"


@pytest.mark.parametrize("name", BUDGETS)
def test_a_step_keeps_to_its_launches_waits_once_and_compiles_nothing(name):
    budget, settings = BUDGETS[name]
    stepper = Stepper(**settings)
    cost = stepper.step()
    check_calls(cost, budget)
    if settings["cuda_graphs"]:
        assert cost.calls.replays > 0
    else:
        assert cost.calls.library_calls > stepper.contract.model.layers
    following = stepper.step()
    assert following.calls == cost.calls
    assert following.peak_bytes == pytest.approx(cost.peak_bytes, rel=0.005), "memory grows from step to step"


@pytest.mark.parametrize("body", ["swift", "edge", "ai", "moe"])
def test_the_memory_estimate_is_within_a_twentieth_of_the_peak(body):
    stepper = Stepper(body=body, cuda_graphs=False)
    check_memory(stepper.step(), stepper.contract)


def test_further_microbatches_add_no_sync():
    stepper = Stepper(body="ai", layers=2, cuda_graphs=False)
    stepper.step(microbatches=3)
    cost = stepper.step(microbatches=3)
    assert (cost.calls.syncs, cost.compilations) == (1, 0)


class TestBrokenTwins:
    """Each is the `swift` that passes above, with one fault, and a budget of just what it launched without it."""

    @pytest.fixture(autouse=True)
    def _healthy(self):
        self.stepper = Stepper(**BUDGETS["swift"][1])
        self.budget = self.stepper.step().calls.launches

    def step_with(self, fault):
        def after_forward(model, inputs, outputs):
            fault(outputs[0])

        self.stepper.state.model.register_forward_hook(after_forward)
        return self.stepper.step()

    def test_reading_the_loss_early_fails(self):
        cost = self.step_with(lambda loss: loss.item())
        with pytest.raises(AssertionError, match="should wait only"):
            check_calls(cost, self.budget)

    def test_one_more_matmul_fails(self):
        x = torch.empty(64, 64, dtype=torch.bfloat16, device="cuda")
        cost = self.step_with(lambda loss: x @ x)
        with pytest.raises(AssertionError, match="too many launches"):
            check_calls(cost, self.budget)

    def test_a_large_temporary_fails(self):
        cost = self.step_with(lambda loss: loss.new_empty(torch.cuda.memory_allocated() // 2, dtype=torch.uint8))
        with pytest.raises(AssertionError, match="estimate is off"):
            check_memory(cost, self.stepper.contract)

    def test_a_batch_of_another_shape_fails(self):
        self.stepper.batch = self.stepper.batch[:16]
        cost = self.stepper.step()
        with pytest.raises(AssertionError, match="compiled again"):
            check_calls(cost, self.budget)
