"""Random bits for stochastic rounding, as a pure function of a key and a position.

Two rounds of xorshift and multiply, with half of the key entering each. It takes a sixth of Philox's operations, which
matters where each operation is a pass over a tensor. The constants are those of Chris Wellons's `lowbias32`.
"""

import hashlib

import torch
from torch import Tensor

MULTIPLIERS = (0x7FEB352D, 0x846CA68B - 2**32)
STRIDE = 0x9E3779B9 - 2**32
"""Adding this to both halves of a key gives an unrelated stream. It is odd, so 2^32 additions never repeat."""


def key_for(*parts: object) -> list[int]:
    """Two 32-bit integers that stand for `parts`."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return [int.from_bytes(digest[start : start + 4], signed=True) for start in (0, 4)]


def wrapped(number: int) -> int:
    """As int32 arithmetic would leave it."""
    return (number + 2**31) % 2**32 - 2**31


def noise(key: Tensor, shape: torch.Size, salt: int) -> Tensor:
    """Uniform over all int16, two from each hash. key: int32 [2]. `salt` tells apart streams that share a key."""
    count = shape.numel()
    bits = torch.arange((count + 1) // 2, device=key.device, dtype=torch.int32 if count < 2**32 else torch.int64).int()
    key = key + wrapped(salt * MULTIPLIERS[1])
    _fold(bits.add_(key[0]), 16).mul_(MULTIPLIERS[0]).bitwise_xor_(key[1])
    _fold(_fold(bits, 15).mul_(MULTIPLIERS[1]), 16)
    return bits.view(torch.int16)[:count].view(shape)


def _fold(bits: Tensor, shift: int) -> Tensor:
    return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1))
