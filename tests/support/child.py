"""The command in a process of its own, forked from one that has PyTorch loaded, so that it starts at once."""

import multiprocessing
import os
import resource
import signal
import time

from narrowcast.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["narrowcast.train.loop", "torch._dynamo", "torch.distributed.fsdp"])


def _run(arguments, cache, log, file_limit):
    os.environ["XDG_CACHE_HOME"] = cache
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if file_limit:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    main(arguments)


def start(*arguments, log=os.devnull, file_limit=None):
    words = [str(argument) for argument in arguments]
    process = CONTEXT.Process(target=_run, args=(words, os.environ["XDG_CACHE_HOME"], log, file_limit), daemon=True)
    process.start()
    return process


def finish(process):
    process.join(120)
    return process.exitcode


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition() and process.is_alive():
        assert time.monotonic() < deadline
        time.sleep(0.0005)
