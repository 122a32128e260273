"""What this process has asked of the mock GPU so far."""

import ctypes
from collections import Counter
from dataclasses import astuple, dataclass, fields

_mock = ctypes.CDLL("libcuda.so.1")
_mock.mock_count.restype = ctypes.c_long
_mock.mock_binary.restype = ctypes.c_char_p


@dataclass(frozen=True)
class Counts:
    """Calls by kind. Subtract an earlier reading for those in between. In a wet run, Triton's kernels are not here."""

    kernels: int
    """PyTorch's, Triton's and Inductor's."""
    library_calls: int
    """cuBLAS's products and cuDNN's attention."""
    replays: int
    """Of CUDA graphs."""
    copies: int
    """Of memory, and fills of it."""
    collectives: int
    syncs: int
    """The times that the host waited for the device."""
    strays: int
    """Kernels that were launched during a capture on a stream outside it, which the graph would leave out."""

    @property
    def launches(self):
        return self.kernels + self.library_calls + self.replays + self.copies + self.collectives

    def __sub__(self, earlier):
        return Counts(*(now - before for now, before in zip(astuple(self), astuple(earlier), strict=True)))


def counts():
    return Counts(*(_mock.mock_count(index) for index in range(len(fields(Counts)))))


def binaries():
    """Launches of each binary that Triton or Inductor has loaded, by its kernel's name and a number of its own."""
    found = Counter()
    launches = ctypes.c_long()
    while name := _mock.mock_binary(ctypes.c_size_t(len(found)), ctypes.byref(launches)):
        found[name.decode(), len(found)] = launches.value
    return found


def count_library_call():
    _mock.mock_library_call()
