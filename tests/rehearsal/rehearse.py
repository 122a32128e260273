"""`make rehearse`: pytest on the mock GPU, first with values and then without. Other arguments go to pytest."""

import argparse
import subprocess
import sys

import launch
import toolchain

TWO_WORKERS = ("-n", "2", "--dist", "loadfile", "--no-loadscope-reorder")
"""A file's cases share what they compile, so they stay together."""
NOTHING_SELECTED = 5
"""pytest's exit status, which `-k` may rightly give for one of the two."""


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--torch", default=toolchain.OLDEST_TORCH, help="the version of PyTorch")
    options, others = parser.parse_known_args()
    if missing := toolchain.what_is_missing(options.torch):
        rule = "!" * 100
        print(f"{rule}\nTHE REHEARSAL WAS SKIPPED, so the GPU path is untested: {missing}.\n{rule}", file=sys.stderr)
        return 0
    statuses = set()
    for kind in ("wet", "dry"):
        print(f"The {kind} rehearsal, on PyTorch {options.torch}", flush=True)
        command = [sys.executable, "-m", "pytest", "-q", *TWO_WORKERS, toolchain.HERE / kind]
        environment = launch.environment(dry=kind == "dry", torch=options.torch)
        statuses.add(subprocess.run([*command, *others], env=environment, check=False).returncode)
    return 0 if statuses - {NOTHING_SELECTED} == {0} else 1


if __name__ == "__main__":
    sys.exit(main())
