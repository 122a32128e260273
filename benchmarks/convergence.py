"""Does each narrow choice end where the body's default does? Paired seeds on the tiny `edge` body.

Usage: python benchmarks/convergence.py CORPUS [SEEDS]
"""

import json
import statistics
import subprocess
import sys
import tempfile

GATE = 0.01
RUNS = {
    "default": [],  # bf16 linears and packed_fp4 attention
    "fp8_delayed": ["--linear", "fp8_delayed"],
    "flash": ["--attention", "flash"],
    "fp8_naive": ["--linear", "fp8_naive"],
}
# A candidate, its baseline, and whether it should pass: the negative control shows that the gate can fail.
COMPARISONS = [("fp8_delayed", "default", True), ("default", "flash", True), ("fp8_naive", "default", False)]


def val_loss(corpus: str, seed: int, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as out:
        options = ["--body", "edge", "--size", "tiny", "--data", corpus, "--seed", str(seed), "--out", out, "--json"]
        done = subprocess.run([sys.executable, "-m", "narrowcast", "train", *options, *flags], capture_output=True)
    result = json.loads(done.stdout)
    if "error" in result:
        sys.exit(result["error"])
    return result["val_loss"] or float("inf")


def main(corpus: str, seeds: str = "5") -> int:
    losses: dict[str, list[float]] = {name: [] for name in RUNS}
    for seed in range(int(seeds)):
        for name, flags in RUNS.items():
            losses[name].append(val_loss(corpus, seed, flags))
            print(f"seed {seed}  {name:12} {losses[name][-1]:.4f}", flush=True)
    surprises = 0
    for candidate, baseline, should_pass in COMPARISONS:
        gaps = [ours / theirs - 1 for ours, theirs in zip(losses[candidate], losses[baseline], strict=True)]
        gap = statistics.fmean(gaps)
        surprises += (gap <= GATE) != should_pass
        print(f"{candidate} against {baseline}: {gap:+.2%} (seeds from {min(gaps):+.2%} to {max(gaps):+.2%})")
    return min(surprises, 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 3 else __doc__)
