"""`narrowcast train` as a user runs it: compiled, at base width, on the built-in English text."""

import json
import mmap

import numpy as np
import pytest
import torch
from mockgpu.counters import counts
from support.small import metrics, narrowcast

from narrowcast.train import host_copy

MAP_NORESERVE = 0x4000
# One block shows all that eighteen would, and its checkpoint is quicker to hash.
SHALLOW = ("--size", "base", "--set", "layers=1")


def train(*options):
    done = narrowcast("train", "--out", "run", "--json", *options)
    assert done.status == 0, done.err
    return done.json


@pytest.mark.parametrize("body", ["swift", "edge", "ai", "moe"])
def test_a_body_trains_under_cuda_graphs_and_resumes(body, tmp_path):
    torch.compiler.reset()  # all that a capture runs must have been compiled by its own warm-up
    before = counts()
    ramp = ("--accumulation", "1,2" if body == "swift" else "1")
    stopped = train("--body", body, *SHALLOW, *ramp, "--steps", 4, "--stop-after", 2, "--set", "cuda_graphs=true")
    assert (stopped["steps"], stopped["finished"]) == (2, False)
    resumed = train("--resume")
    assert (resumed["steps"], resumed["finished"], resumed["skipped"]) == (4, True, 0)
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 2, 3, 4]
    calls = counts() - before
    assert calls.replays >= 4
    assert calls.strays == 0
    assert narrowcast("audit", "run").status == 0


@pytest.fixture
def reserved(monkeypatch):
    """A host with room for a copy of the state, so that it is saved in the background. Gives the copies' sizes."""
    sizes = []

    def reserve_unbacked(copy, size):
        if size > len(copy._buffer):
            sizes.append(size)
            copy._buffer = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), np.uint8)

    monkeypatch.setattr(host_copy, "free_host_memory", lambda: 128 * 2**30)
    monkeypatch.setattr(host_copy.HostCopy, "reserve", reserve_unbacked)
    return sizes


def test_the_whole_ai_body_trains_on_its_native_path_and_is_saved(tmp_path, reserved):
    done = narrowcast(
        "train", "--body", "ai", "--size", "base", "--steps", 3, "--checkpoint-every", 2, "--out", "run", "--json"
    )
    assert done.status == 0, done.err
    assert (done.json["finished"], done.json["valid"]) == (True, True)
    assert "linears fp8_delayed (native), attention packed_fp4 (native)" in done.err

    checkpoint, _ = sorted((tmp_path / "run/checkpoints").iterdir())
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    parameters = manifest["observed"]["optimizer"]["parameters"]
    assert parameters > 1.8e9
    files = [path.stat() for path in checkpoint.glob("*.safetensors")]
    state_bytes = 12 * parameters  # a weight and two moments, in FP32
    assert [sum(file.st_size for file in files), *reserved] == pytest.approx([state_bytes] * 2, rel=0.001)
    assert sum(file.st_blocks for file in files) * 512 < 1e9, "the mock should have left holes"
