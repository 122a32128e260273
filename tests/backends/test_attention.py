import pytest
import torch
from support import oracle
from torch.profiler import profile

from narrowcast.backends.cuda import fp4
from narrowcast.backends.fused_attention import fused_attention
from narrowcast.nn.attention import CausalAttention


def packed(device, head_dim):
    return CausalAttention("packed_fp4", "native" if device.capability else "emulated", head_dim, device)


def inputs(batch, length, heads, kv_heads, head_dim):
    """Slices of one projection, as in the model."""
    qkv = torch.randn(batch, length, heads + 2 * kv_heads, head_dim).bfloat16().float()
    return [x.requires_grad_() for x in qkv.split([heads, kv_heads, kv_heads], dim=2)]


def with_gradients(attend, qkv, grad):
    out = attend(*qkv)
    return out, *torch.autograd.grad(out, qkv, grad.to(out))


@pytest.mark.parametrize("shape", [(2, 17, 2, 2, 64), (1, 300, 4, 2, 64), (2, 128, 1, 1, 256), (1, 161, 3, 1, 256)])
def test_packed_attention_matches_fp64_on_the_rounded_q_and_k(where, shape):
    q, k, v = inputs(*shape)
    grad = torch.randn_like(q)
    exact = [oracle.scaled(q, "e2m1", -1), oracle.scaled(k, "e2m1", -1), v.detach().double().cpu()]
    expected = with_gradients(oracle.attention, [x.requires_grad_() for x in exact], grad)
    found = with_gradients(packed(where, shape[-1]), [q, k, v], grad)
    assert all(oracle.error(a, b) < 5e-3 for a, b in zip(found, expected, strict=True))
    assert oracle.error(found[0], oracle.attention(q, k, v)) > 0.03  # it really was FP4


def test_no_token_depends_on_a_later_one(where):
    qkv = inputs(1, 150, 2, 1, 64)
    changed = [torch.cat([x[:, :140], 1000 * x[:, 140:]], dim=1) for x in qkv]
    attend = packed(where, 64)
    assert torch.equal(attend(*qkv)[:, :140], attend(*changed)[:, :140])


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_or_inf_is_not_hidden(where, operand, bad):
    qkv = [x.detach() for x in inputs(1, 20, 1, 1, 64)]
    qkv[operand][0, 7, 0, 3] = bad
    assert not packed(where, 64)(*qkv)[0, 7].isfinite().all()


def test_zero_queries_and_keys_average_the_values(where):
    q, k, v = inputs(1, 20, 1, 1, 64)
    assert oracle.error(packed(where, 64)(0 * q, 0 * k, v)[0, -1], v[0].mean(0)) < 5e-3


def test_packing_is_exact_two_to_a_byte(native):
    x = torch.randn(2, 9, 3, 64)
    x[0, 0, 0, :8] = torch.tensor([6, 0.25, 0.75, 1.25, -1.75, 2.5, -3.5, 5])  # every tie, under a scale of 1
    data, scales, e4m3 = fp4.pack(x.to(native.name))
    again, values = fp4.unpack(data, scales)
    expected = oracle.scaled(x, "e2m1", -1).transpose(1, 2)
    assert data.nbytes == x.numel() // 2
    assert torch.equal((e4m3.double() * fp4.UNPACKED_STEP * scales[..., None]).cpu(), expected)
    assert torch.equal(again.view(torch.uint8), e4m3.view(torch.uint8))
    assert torch.equal(values.cpu(), expected.float().bfloat16())


def test_backward_keeps_q_and_k_packed(native):
    with torch.device(native.name):
        attend, qkv, saved = packed(native, 64), inputs(1, 32, 2, 2, 64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        attend(*qkv)
    large = sorted(t.nbytes for t in saved if t.ndim == 4)
    assert large == [qkv[0].numel() // 2] * 2 + [qkv[2].nbytes] * 2  # Q and K; V and the output


@pytest.mark.parametrize("head_dim", [32, 64, 256, 512])
def test_flash_matches_fp64_and_never_takes_the_math_kernel(head_dim):
    qkv = inputs(2, 33, 4, 2, head_dim)
    with profile() as seen:
        out = fused_attention(*qkv)
    assert oracle.error(out, oracle.attention(*(x.double() for x in qkv))) < 1e-5
    assert [event.key for event in seen.key_averages() if "_scaled_dot_product" in event.key] == [
        "aten::_scaled_dot_product_flash_attention_for_cpu"
    ]
