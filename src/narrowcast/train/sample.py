"""Text from a run's last good checkpoint, under the precision that it trained in."""

from dataclasses import dataclass

import torch

from narrowcast.errors import CheckError
from narrowcast.run.folder import RunFolder
from narrowcast.train.stored import load


@dataclass(frozen=True)
class Sampling:
    tokens: int
    temperature: float
    top_k: int
    seed: int


def sample(run: RunFolder, prompt: str, sampling: Sampling, device: str) -> str:
    """The text that follows `prompt`."""
    stored = load(run, device)
    model, tokenizer, contract = stored.model, stored.tokenizer, stored.model.contract
    given = tokenizer.encode([prompt.encode(errors="replace").decode()])[0].tolist()
    start = given or tokenizer.separator.tolist() or [0]
    drawn: list[int] = []
    generator = torch.Generator().manual_seed(sampling.seed)
    with torch.no_grad():
        for _ in range(sampling.tokens):
            context = torch.tensor([(start + drawn)[-contract.schedule.sequence :]], device=contract.device.name)
            drawn.append(_draw(model.next_logits(context)[0, : tokenizer.vocab].cpu(), sampling, generator))
    # Decoded together, since a tokenizer may drop the space before a first word.
    return tokenizer.decode(given + drawn)[len(tokenizer.decode(given)) :]


def _draw(logits: torch.Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise CheckError("This checkpoint gives logits that are not finite: its run diverged.")
    best, tokens = logits.double().topk(min(sampling.top_k, len(logits)))
    if not sampling.temperature > 0:
        return int(tokens[0])
    return int(tokens[torch.multinomial(((best - best[0]) / sampling.temperature).softmax(0), 1, generator=generator)])
