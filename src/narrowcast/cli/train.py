from dataclasses import asdict

from narrowcast.cli.options import Json, answer, takes_request
from narrowcast.contract.request import Request


@takes_request
def train(request: Request, as_json: Json = False) -> None:
    """Train a body under its precision contract."""
    from narrowcast.train import loop

    outcome = loop.train(request)
    verdict = "" if outcome.valid else f"\nThe run is not valid: {outcome.reason}."
    text = f"{outcome.steps} steps, validation loss {outcome.val_loss:.4f} nats a token. Saved in {outcome.out}"
    answer(as_json, asdict(outcome), text + verdict, outcome.valid)
