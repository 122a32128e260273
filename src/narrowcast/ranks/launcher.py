"""Running a job: alone, as a rank under torchrun, or by starting its ranks on this machine."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

from narrowcast.errors import CheckError, InputError, NarrowcastError
from narrowcast.ranks.interrupts import on_interrupt
from narrowcast.ranks.join import Job, RankLostError, Seat, as_a_rank
from narrowcast.ranks.world import ALONE

T = TypeVar("T")
_GRACE_SECONDS = 2.0
"""After one rank has failed, the others have this long to say what they saw. Then they are killed."""


def run_job(job: Job[T], nproc: object) -> T:
    if seat := Seat.from_torchrun():
        if job.request.flags.get("nproc", 1) != 1:
            raise InputError("torchrun has started the ranks already. Leave out --nproc.")
        return as_a_rank(job, seat)
    if nproc == 1:
        return job.work(replace(job.request, ranks=1), ALONE)
    contract = job.resolve(job.request)  # which refuses a bad nproc too
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["narrowcast.train.loop", "torch._dynamo", "torch.distributed.fsdp"])
    threads = torch.get_num_threads()
    threads = threads if "OMP_NUM_THREADS" in os.environ else max(threads // contract.ranks, 1)
    with tempfile.TemporaryDirectory() as folder:
        processes, pipes = [], []
        try:
            for rank in range(contract.ranks):
                seat = Seat(rank, contract.ranks, rank, f"file://{folder}/meeting", contract.identity)
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_rank, args=(job, seat, theirs, dict(os.environ), threads))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            return _outcome(processes, _watch(processes, pipes))
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank(job: Job[Any], seat: Seat, pipe: Connection, environment: dict[str, str], threads: int) -> None:
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo"} | environment)
    torch.set_num_threads(threads)
    threading.Thread(target=_end_with_the_launcher, daemon=True).start()
    try:
        pipe.send(as_a_rank(job, seat))
    except (NarrowcastError, OSError, KeyboardInterrupt) as error:
        pipe.send(error)
    sys.stderr.flush()
    os._exit(0)  # a group with a lost member may never shut down


def _end_with_the_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os._exit(1)


def _watch(processes: Sequence[BaseProcess], pipes: Sequence[Connection]) -> dict[int, Any]:
    """What each rank sent, in the order that they ended; None from one that ended without a word."""

    def pass_on(number: int, _: object) -> None:
        for pid in (process.pid for process in processes if process.pid and process.is_alive()):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    sent: dict[int, Any] = {}
    deadline = None
    with on_interrupt(pass_on):
        while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in sent]:
            if not (ready := wait(waiting, None if deadline is None else max(deadline - time.monotonic(), 0))):
                break
            for rank in (rank for rank, pipe in enumerate(pipes) if pipe in ready):
                sent[rank] = None
                with suppress(EOFError):
                    sent[rank] = pipes[rank].recv()
                # Rank 0 has the result, and may have more to write than the others.
                if deadline is None and (rank == 0 or sent[rank] is None or isinstance(sent[rank], BaseException)):
                    deadline = time.monotonic() + _GRACE_SECONDS
    return sent


def _outcome(processes: Sequence[BaseProcess], sent: dict[int, Any]) -> Any:
    """Rank 0's result, or else the failure that caused the others."""
    if silent := [rank for rank, word in sent.items() if word is None]:
        how = _how_it_ended(processes[silent[0]])
        raise CheckError(f"Rank {silent[0]} {how}, so the job has stopped. Any checkpoints are intact.")
    if errors := [word for word in sent.values() if isinstance(word, BaseException)]:
        raise min(errors, key=lambda error: isinstance(error, RankLostError))
    return sent[0]


def _how_it_ended(process: BaseProcess) -> str:
    process.join(_GRACE_SECONDS)
    if (status := process.exitcode or 0) >= 0:
        return "failed"
    hint = ", as NCCL does when another rank hangs" if status == -signal.SIGABRT else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"
