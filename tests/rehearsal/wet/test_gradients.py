"""Each body's loss and gradients on the mock GPU's native path, against the CPU's emulated ones."""

import pytest
import torch
from support import small
from torch.utils._python_dispatch import TorchDispatchMode

from narrowcast.backends.device import find_device
from narrowcast.optim.adamw import MOMENTS
from narrowcast.train.state import TrainState

# The GPU keeps activations in BF16, which tips some values to the neighbouring FP8 or FP4 one.
LOSS_TOLERANCE = 0.001
GRADIENT_TOLERANCE = 0.25


class Pair:
    """One body on both devices. At a rate of 0 the weights stay equal, and the first moments average the gradients."""

    def __init__(self, body):
        on_gpu = small.contract(find_device("cuda"), body=body, layers=1, lr=0.0, cuda_graphs=False)
        numerics = {key: on_gpu.settings[key] for key in ("linear", "attention")}
        self.cpu = TrainState(small.contract(body=body, layers=1, lr=0.0, backend="emulated", **numerics))
        self.gpu = TrainState(on_gpu, self.cpu.tensors("model"))

    def check_step(self, seed):
        found = self.gpu.step([small.batch(seed)])
        expected = self.cpu.step([small.batch(seed)])
        moments = self.gpu.tensors(MOMENTS[0])
        errors = {
            name: float((moments[name].cpu() - moment).norm() / moment.norm())
            for name, moment in self.cpu.tensors(MOMENTS[0]).items()
        }
        assert {name: error for name, error in errors.items() if not error < GRADIENT_TOLERANCE} == {}, "gradients"
        assert found.loss == pytest.approx(expected.loss, rel=LOSS_TOLERANCE)


@pytest.mark.parametrize("body", ["swift", "edge", "ai", "moe"])
def test_a_body_agrees_with_the_emulation(body):
    pair = Pair(body)
    assert {site.backend for site in pair.gpu.contract.sites} == {"native"}
    pair.check_step(seed=0)
    pair.check_step(seed=1)  # in which delayed scales have a history


class Tampering(TorchDispatchMode):
    """Changes the second operand of each FP8 matmul."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.overloadpacket is torch.ops.aten._scaled_mm:
            arguments = (arguments[0], self.change(arguments[1]), *arguments[2:])
        return operator(*arguments, **options or {})


def row_major(operand):
    return operand.contiguous()


def row_major_but_labelled_column_major(operand):
    return operand.contiguous().view(operand.T.shape).T


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (row_major, RuntimeError, "column-major|col_major"),
        (row_major_but_labelled_column_major, AssertionError, "gradients"),
    ],
)
def test_a_wrong_operand_layout_fails(fault, error, words):
    pair = Pair("ai")
    pair.check_step(seed=0)  # so that the self-checks are over, and cannot be what catches it
    with Tampering(fault), pytest.raises(error, match=words):
        pair.check_step(seed=1)
