"""Run Python, or the narrowcast command, on the mock GPU. See docs/rehearsal.md.

python tests/rehearsal/launch.py narrowcast doctor
python tests/rehearsal/launch.py --dry benchmarks/host.py body=ai
python tests/rehearsal/launch.py --sm 100 -- -c 'import torch; print(torch.cuda.get_device_name())'
"""

import argparse
import os
import sys
from pathlib import Path

import toolchain

# By architecture: a name, and MiB of memory. The name sets the mock's records apart from those of any real GPU.
GPUS = {
    80: ("Mock NVIDIA A100-SXM4-80GB", 81_050),
    89: ("Mock NVIDIA L40S", 45_460),
    90: ("Mock NVIDIA H100 80GB HBM3", 81_079),
    100: ("Mock NVIDIA B200", 182_630),
    120: ("Mock NVIDIA GeForce RTX 5090", 32_110),
}


def environment(*, dry, sm=90, gpus=2, mib=None, torch=toolchain.OLDEST_TORCH, cache=None):
    """This process's variables, changed so that any Python started with them, and its children, see the mock."""
    home = toolchain.home()
    site = toolchain.site(torch)
    mock = toolchain.mock(site)
    name, memory = GPUS[sm]
    tests = toolchain.HERE.parent
    inherited = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    path = [toolchain.HERE / "startup", site, *inherited, tests.parent / "src", toolchain.HERE, tests]
    ours = {
        "MOCK_DRY": int(dry),
        "MOCK_SM": sm,
        "MOCK_GPUS": gpus,
        "MOCK_NAME": name,
        "MOCK_MIB": mib or memory,
        "LD_PRELOAD": mock / "libcuda.so.1",
        "LD_LIBRARY_PATH": mock,
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "TRITON_INTERPRET": int(not dry),
        "TRITON_LIBCUDA_PATH": mock,
        # Nothing that is compiled, timed or chosen here may be found by a run on a real GPU.
        "TRITON_CACHE_DIR": home / "triton",
        "TORCHINDUCTOR_CACHE_DIR": home / "inductor",
        "XDG_CACHE_HOME": cache or home / "cache",
        "REHEARSAL_HOME": home,
    }
    one_thread = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return one_thread | dict(os.environ) | {variable: str(value) for variable, value in ours.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dry", action="store_true", help="really compile and launch, with no values")
    parser.add_argument("--sm", type=int, default=90, choices=GPUS, help="the architecture")
    parser.add_argument("--gpus", type=int, default=2, help="how many there are")
    parser.add_argument("--mib", type=int, help="the memory of each")
    parser.add_argument("--torch", default=toolchain.OLDEST_TORCH, help="the version of PyTorch")
    parser.add_argument("--cache", type=Path, help="stands for XDG_CACHE_HOME; by default, one that rehearsals share")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="`narrowcast` and its arguments, or Python's")
    options = vars(parser.parse_args())
    command = options.pop("command")
    if command[:1] == ["--"]:
        command = command[1:]
    if command[:1] == ["narrowcast"]:
        command = ["-m", *command]
    if not command:
        parser.error("Name a script, or `narrowcast` and its arguments.")
    if missing := toolchain.what_is_missing(options["torch"]):
        parser.error(f"The rehearsal cannot run here: {missing}.")
    os.execve(sys.executable, [sys.executable, *command], environment(**options))


if __name__ == "__main__":
    main()
