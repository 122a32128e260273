import pytest
import torch
from support import oracle

from narrowcast.nn.activations import Stash, rms_norm, swiglu

CASES = {
    "norm": (lambda x, gain, stash: rms_norm(x, gain, 1e-6, stash), [(2, 64, 128), (128,)]),
    "odd norm": (lambda x, gain, stash: rms_norm(x, gain, 1e-6, stash), [(3, 7, 2, 50), (50,)]),
    "swiglu": (swiglu, [(2, 64, 128), (2, 64, 128)]),
}


@pytest.mark.parametrize("case", CASES)
def test_forward_is_exact_and_backward_works_from_block_scaled_fp8(where, case):
    function, shapes = CASES[case]
    inputs = [torch.randn(shape).mul_(3).requires_grad_() for shape in shapes]
    grad, saved = torch.randn(shapes[0]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        narrow = function(*inputs, Stash("auto", where))
    wide = function(*inputs, None)
    assert torch.equal(narrow, wide)
    errors = map(oracle.error, torch.autograd.grad(narrow, inputs, grad), torch.autograd.grad(wide, inputs, grad))
    assert all(1e-4 < error < 0.04 for error in errors)
    if case != "odd norm":
        assert sum(t.nbytes for t in saved if t.ndim > 1) == sum(x.numel() for x in inputs if x.ndim > 1) * 33 / 32
