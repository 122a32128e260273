"""Text from a run's latest checkpoint, under the precision that it trained in."""

from dataclasses import dataclass

import torch

from narrowcast.backends.device import find_device
from narrowcast.contract.resolve import moved
from narrowcast.contract.settings import Control
from narrowcast.errors import CheckError, InputError
from narrowcast.models.decoder import Decoder
from narrowcast.train.checkpoint import Checkpoint
from narrowcast.train.folder import RunFolder
from narrowcast.train.process import set_up


@dataclass(frozen=True)
class Sampling:
    tokens: int
    temperature: float
    top_k: int
    seed: int


def sample(run: RunFolder, prompt: str, sampling: Sampling, device: str) -> str:
    """The text that follows `prompt`."""
    contract = moved(run.read_contract(), find_device(device), Control(compile=False))
    if not (steps := run.checkpoint_steps()):
        raise InputError(f"{run.path} has no checkpoint yet.")
    checkpoint = Checkpoint(run.checkpoint_folder(steps[-1]))
    set_up(torch.device(contract.device.name), deterministic=False)
    model = Decoder(contract, checkpoint.read("model")).eval()
    model.precision.load_state_dict(checkpoint.read("scales"))

    tokens = list((prompt or "\n").encode(errors="surrogateescape"))
    given, generator = len(tokens), torch.Generator().manual_seed(sampling.seed)
    with torch.no_grad():
        for _ in range(sampling.tokens):
            context = torch.tensor([tokens[-contract.schedule.sequence :]], device=contract.device.name)
            tokens.append(_draw(model.next_logits(context)[0, : contract.content.vocab].cpu(), sampling, generator))
    return bytes(tokens[given:]).decode(errors="replace")


def _draw(logits: torch.Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise CheckError("This checkpoint gives logits that are not finite: its run diverged.")
    best, tokens = logits.double().topk(min(sampling.top_k, len(logits)))
    if not sampling.temperature > 0:
        return int(tokens[0])
    return int(tokens[torch.multinomial(((best - best[0]) / sampling.temperature).softmax(0), 1, generator=generator)])
