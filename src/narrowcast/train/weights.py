"""A state's tensors to and from a checkpoint's safetensors files."""

import hashlib
from collections.abc import Mapping

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from narrowcast.run.checkpoint import Checkpoint


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """The identity of a set of weights, wherever they are kept."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_part(checkpoint: Checkpoint, part: str, tensors: Mapping[str, Tensor]) -> None:
    copies = {name: x.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in tensors.items()}
    save_file(copies, checkpoint.part(part), metadata={"format": "pt"})


def read_part(checkpoint: Checkpoint, part: str) -> dict[str, Tensor]:
    return load_file(checkpoint.part(part))
