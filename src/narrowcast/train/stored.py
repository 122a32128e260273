"""A stored run's model, as its last good checkpoint left it."""

from dataclasses import dataclass

import torch

from narrowcast.backends.device import find_device
from narrowcast.contract.resolve import moved
from narrowcast.contract.settings import Control
from narrowcast.data.tokenizer import Tokenizer, load_tokenizer
from narrowcast.errors import CheckError, InputError
from narrowcast.models.base import Model
from narrowcast.models.build import build
from narrowcast.run.checkpoint import Checkpoint
from narrowcast.run.folder import RunFolder
from narrowcast.train.guard import Guard
from narrowcast.train.process import set_up
from narrowcast.train.weights import Part


@dataclass(frozen=True)
class Stored:
    model: Model
    """In evaluation mode, under the recipes and scales that it last trained with."""
    tokenizer: Tokenizer
    checkpoint: Checkpoint


def load(run: RunFolder, device: str) -> Stored:
    contract = moved(run.record().contract, find_device(device), Control(compile=False))
    if (checkpoint := run.last_good(contract.identity)) is None:
        raise InputError(f"{run.path} has no checkpoint yet. Wait for its first, or go on with train --resume.")
    tokenizer = load_tokenizer(run.tokenizer_name(contract.content.tokenizer))
    if tokenizer.identity != contract.content.tokenizer:
        raise CheckError(f"{run.tokenizer_file} is not the tokenizer that this run trained with. Restore that one.")
    set_up(torch.device(contract.device.name), deterministic=False)
    model = build(contract, Part(checkpoint, "model")).eval()
    model.moved = Guard.stored(checkpoint.manifest).moved
    model.enter(checkpoint.step)
    model.precision.load_state_dict(Part(checkpoint, "scales"))
    return Stored(model, tokenizer, checkpoint)
