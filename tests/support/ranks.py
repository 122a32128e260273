"""Real ranks on gloo, forked from a process that has PyTorch loaded."""

import json
import os
import runpy
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from support import child


def _call(path, name, arguments):
    torch.set_num_threads(1)
    runpy.run_path(path)[name](*arguments)


def call(function, *arguments):
    """Start a function from the top level of a test file, in a process of its own."""
    process = child.CONTEXT.Process(target=_call, args=(function.__code__.co_filename, function.__name__, arguments))
    process.daemon = True
    process.start()
    return process


def _rank(rank, size, folder, path, name, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/meeting", timedelta(seconds=90), size, rank)
    Path(folder, str(rank)).write_text(json.dumps(runpy.run_path(path)[name](rank, *arguments)))
    dist.barrier()
    os._exit(0)


def on_ranks(size, function, *arguments):
    """What such a function returns on each rank, given the rank."""
    with tempfile.TemporaryDirectory() as folder:
        given = (size, folder, function.__code__.co_filename, function.__name__, arguments)
        processes = [call(_rank, rank, *given) for rank in range(size)]
        assert [child.finish(process) for process in processes] == [0] * size
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(size)]
