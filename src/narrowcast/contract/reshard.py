"""Resuming on another number of ranks, with the same global batch."""

import math

from narrowcast.contract.contract import Batching, Contract
from narrowcast.errors import InputError


def resharded(stored: Contract, asked: Contract) -> Contract:
    """`asked`, with a microbatch and an accumulation that give its ranks the stored run's windows at each step.

    Unless the user has changed those two as well, and to another global batch: that is left to be refused.
    """
    now, begun = asked.batching, stored.begun or stored.batching
    as_before = any(
        (now.microbatch, now.accumulation) == (b.microbatch, b.accumulation) for b in (begun, stored.batching)
    )
    same_ranks = now.ranks == stored.ranks
    if not same_ranks and now.windows == begun.windows:
        found = now
    elif as_before:
        found = stored.batching if same_ranks else _dealt(begun, now.ranks)
    else:
        return asked
    schedule = asked.schedule.model_copy(update={"microbatch": found.microbatch, "accumulation": found.accumulation})
    return asked.model_copy(update={"schedule": schedule, "begun": None if found == begun else begun})


def _dealt(begun: Batching, ranks: int) -> Batching:
    """The microbatch never grows, so what fitted in memory still does."""
    each, spare = divmod(math.gcd(*begun.windows), ranks)
    if spare:
        windows = " or ".join(map(str, dict.fromkeys(begun.windows)))
        raise InputError(
            f"This run takes {windows} windows a step, which {ranks} ranks cannot share evenly. Use a number that can."
        )
    microbatch = math.gcd(each, begun.microbatch)
    return Batching(
        ranks=ranks, microbatch=microbatch, accumulation=tuple(n // (ranks * microbatch) for n in begun.windows)
    )
