"""The README's plot, from `bench --estimate`. It needs torchao.

Usage: python benchmarks/traffic_plot.py docs/traffic.png
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from narrowcast.measure.bench.estimate import estimate
from narrowcast.report.plots import png

SHOWN = {"fp8_delayed": "narrowcast, fp8_delayed", "torchao": "torchao FP8, compiled", "bf16": "BF16, compiled"}
SEGMENTS = {
    "matmuls": (["matmuls"], "#2f6db5"),
    "attention": (["attention"], "#7aa6d9"),
    "norms, SwiGLU, casts": (["between the matmuls"], "#e08a2e"),
    "head, embedding": (["head", "embedding"], "#8c8c8c"),
    "optimizer": (["optimizer"], "#3f9b6b"),
}


def main(out: str) -> None:
    found = estimate(["ai"], "base").step
    steps = [found[name] for name in SHOWN]
    figure = Figure(figsize=(8, 2.7), layout="constrained")
    axes = figure.subplots()
    ends = np.zeros(len(steps))
    for label, (parts, colour) in SEGMENTS.items():
        ms = [sum(step.parts[part].ms for part in parts) for step in steps]
        bars = axes.barh(list(SHOWN.values()), ms, left=ends, height=0.65, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f", label_type="center", color="white", fontsize=8)
        ends += ms
    axes.bar_label(bars, [f"{step.ms:.0f} ms, {step.speedup:.2f}×" for step in steps], padding=5)
    axes.invert_yaxis()
    axes.set(xlabel="estimated ms for 8,192 tokens (less is better)", xlim=(0, 1.24 * ends.max()))
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("A training step of the 2B ai body on an H100: an estimate, counted and not timed", fontsize=11)
    figure.legend(frameon=False, loc="outside lower center", ncols=len(SEGMENTS), fontsize=9)
    Path(out).write_bytes(png(figure))


if __name__ == "__main__":
    main(*sys.argv[1:])
