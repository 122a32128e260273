"""Blackwell's block-scaled matmuls on a CPU: PyTorch checks the arguments, and torchao reads the scales' layout."""

import torch
import torch.nn.functional as F


def values(data, scales, length):
    from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4
    from torchao.prototype.mx_formats.utils import from_blocked

    packed = data.dtype == torch.float4_e2m1fn_x2
    elements = f4_unpacked_to_f32(unpack_uint4(data.view(torch.uint8))) if packed else data.float()
    scales = from_blocked(scales.float(), len(elements), elements.shape[1] // length)
    return elements.double() * scales.double().repeat_interleave(length, 1)


def on_meta(x):
    if isinstance(x, list):
        return list(map(on_meta, x))
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if torch.is_tensor(x) else x


def stand_in(monkeypatch):
    one_level, two_levels = torch._scaled_mm, F.scaled_mm

    def mxfp8(a, b, a_scales, b_scales, *rest, **options):
        if a_scales.dtype != torch.float8_e8m0fnu:
            return one_level(a, b, a_scales, b_scales, *rest, **options)
        like = one_level(*on_meta([a, b, a_scales, b_scales]), *rest, **options)
        return (values(a, a_scales, 32) @ values(b.T, b_scales, 32).T).to(like.dtype)

    def nvfp4(*arguments, **options):
        like = two_levels(*on_meta(list(arguments)), **options)
        a, b, (a_scales, a_outer), _, (b_scales, b_outer), *_ = arguments
        return (values(a, a_scales, 16) @ values(b.T, b_scales, 16).T * a_outer * b_outer).to(like.dtype)

    monkeypatch.setattr(torch, "_scaled_mm", mxfp8)
    monkeypatch.setattr(F, "scaled_mm", nvfp4)
