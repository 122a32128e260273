"""The Python half of the mock GPU. The other, in native/, runs PyTorch's CUDA build with kernels that do nothing.

A wet run then works out each operation's values on the CPU, and interprets Triton. It is eager and small.
A dry run has no values. Triton and Inductor compile for the GPU and go through their real launchers, at any size.
"""

import os
from importlib import import_module

from mockgpu import ledger
from mockgpu.hooks import after_import

DRY = os.environ.get("MOCK_DRY") == "1"


def install():
    """Nothing is imported or changed until the program itself imports the module concerned."""
    after_import("narrowcast.evidence.ledger", ledger.confine)
    for name in ("cudnn", "dry" if DRY else "wet"):
        after_import("torch", lambda _, name=name: import_module(f"mockgpu.{name}").install())
