"""Being one rank: resolve the contract, join the others, work, and stop if any of them is lost."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from narrowcast import messages
from narrowcast.contract.contract import Contract
from narrowcast.contract.request import Request
from narrowcast.errors import CheckError, InputError, NarrowcastError, first_line
from narrowcast.ranks.world import World

T = TypeVar("T")
JOINING = timedelta(minutes=30)
"""How long the ranks wait for each other at the start, when some may still be tokenizing."""


class RankLostError(CheckError):
    """This rank is sound, and another is not."""


@dataclass(frozen=True)
class Job(Generic[T]):
    request: Request
    resolve: Callable[[Request], Contract]
    work: Callable[[Request, World], T]


@dataclass(frozen=True)
class Seat:
    rank: int
    size: int
    local_rank: int
    meeting: str = "env://"
    identity: str | None = None
    """The contract's, if a launcher has resolved it already."""

    @classmethod
    def from_torchrun(cls) -> "Seat | None":
        if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
            return None
        try:
            seat = cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_RANK", 0)))
        except ValueError:
            seat = None
        if seat is None or not 0 <= seat.rank < seat.size or not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise InputError("RANK and WORLD_SIZE are set, but not as torchrun sets them. Use torchrun, or unset them.")
        return seat


def as_a_rank(job: Job[T], seat: Seat) -> T:
    request = replace(job.request, ranks=seat.size, local_rank=seat.local_rank)
    messages.mute(seat.rank > 0)
    # A rank that cannot resolve still joins, to tell the others, who would otherwise wait for it.
    resolved: Contract | NarrowcastError
    try:
        resolved = job.resolve(request)
    except NarrowcastError as error:
        resolved = error

    def checked() -> Contract:
        if isinstance(resolved, NarrowcastError):
            raise resolved
        if seat.identity not in (None, resolved.identity):
            raise CheckError("The data, the config or the ledger changed while the ranks were starting. Start again.")
        return resolved

    try:
        dist.init_process_group("gloo", seat.meeting, JOINING, seat.size, seat.rank)
        joining = World(seat.rank, seat.size)
        contract = joining.together(checked)
        if len(set(joining.share(contract.device.is_gpu))) > 1:
            raise CheckError("Some ranks have a GPU, and some have none. Give all of them the same --device.")
        if contract.device.is_gpu:
            torch.cuda.set_device(contract.device.name)
        timeout = timedelta(seconds=joining.share(contract.control.rank_timeout)[0])
        result = job.work(request, World(seat.rank, seat.size, new_group(None, contract, timeout), timeout))
    except RuntimeError as error:
        if isinstance(error, NarrowcastError) or not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise
        cause = re.sub(r"^\[.*?\] ", "", first_line(error))[:160]
        raise RankLostError(f"Rank {seat.rank} lost touch with another, which has died or hangs: {cause}") from None
    dist.destroy_process_group()
    return result


def new_group(ranks: list[int] | None, contract: Contract, timeout: timedelta | None) -> dist.ProcessGroup:
    """Every group has the job's timeout, which PyTorch's own subgroups would not."""
    return dist.new_group(ranks, timeout, "cpu:gloo,cuda:nccl" if contract.device.is_gpu else "gloo")
