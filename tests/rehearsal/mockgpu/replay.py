"""CUDA graphs in a wet run. As on a GPU, a capture records work on raw addresses, and a replay does it there."""

import torch
from torch.utils._python_dispatch import _disable_current_modes

_recording = None


def install():
    graph = torch.cuda.CUDAGraph
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def begin_recording(self, *arguments, **options):
        global _recording
        begin(self, *arguments, **options)
        _recording = self.recorded = []

    def end_recording(self):
        global _recording
        _recording = None
        end(self)

    def replay_recorded(self):
        replay(self)
        for work in self.recorded:
            issue(work)

    graph.capture_begin = begin_recording
    graph.capture_end = end_recording
    graph.replay = replay_recorded


def is_capturing():
    return _recording is not None


def issue(work):
    """Do it now, or record it if a capture is under way."""
    if is_capturing():
        _recording.append(work)
        return
    with _disable_current_modes(), torch.no_grad():
        work()
