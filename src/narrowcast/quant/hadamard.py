"""The random Hadamard transform. It is orthogonal, so applied to both operands it cancels in their product."""

import torch
from torch import Tensor

from narrowcast.casts import HADAMARD_POINTS

SIGNS = 0b1011_0010_1110_0100
"""One fixed draw: bit i is set where input i is negated."""

_MATRIX = [
    [(-1) ** ((i & j).bit_count() + (SIGNS >> i & 1)) * HADAMARD_POINTS**-0.5 for j in range(HADAMARD_POINTS)]
    for i in range(HADAMARD_POINTS)
]
_ON_DEVICE: dict[torch.device, Tensor] = {}


def rotated(x: Tensor, axis: int = -1, inverse: bool = False) -> Tensor:
    """Each 16 values along `axis` (-1 or -2) of an FP32 tensor, times the matrix."""
    matrix = _matrix(x).T if inverse else _matrix(x)
    groups = torch.unflatten(x, axis, (x.shape[axis] // HADAMARD_POINTS, HADAMARD_POINTS))
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        return (groups @ matrix if axis == -1 else matrix.T @ groups).flatten(axis - 1, axis)


def _matrix(like: Tensor) -> Tensor:
    """Kept for each device, since a copy to a GPU would make the host wait."""
    if type(like) is not Tensor:  # it has no data, and is only here for its shape
        return like.new_empty(HADAMARD_POINTS, HADAMARD_POINTS)
    if like.device not in _ON_DEVICE:
        _ON_DEVICE[like.device] = like.new_tensor(_MATRIX)
    return _ON_DEVICE[like.device]
