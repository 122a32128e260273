"""The README's plot, from `bench --estimate`. It needs torchao.

Usage: python benchmarks/traffic_plot.py docs/traffic.png
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from narrowcast.measure.bench.estimate import estimate
from narrowcast.report.plots import png

SHOWN = {"torchao": "torchao FP8, eager", "bf16": "narrowcast BF16", "fp8_delayed": "narrowcast FP8, delayed"}


def main(out: str) -> None:
    found = estimate(["ai"], "base").bodies["ai"]
    counts = [found[name] for name in SHOWN]
    casts, rest = [c.cast_bytes / 1e9 for c in counts], [(c.bytes - c.cast_bytes) / 1e9 for c in counts]
    figure = Figure(figsize=(7.5, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(SHOWN.values()), rest, label="matmuls, attention, norms")
    bars = axes.barh(list(SHOWN.values()), casts, left=rest, label="added by casts")
    axes.bar_label(bars, [f"{c.bytes / 1e9:.1f} GB, {c.launches} launches" for c in counts], padding=4)
    axes.set(xlabel="GB moved, forward and backward (less is better)", xlim=(0, 1.4 * (casts[0] + rest[0])))
    axes.set_title("One block of the 2B ai body on an H100: counted, not timed", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    Path(out).write_bytes(png(figure))


if __name__ == "__main__":
    main(*sys.argv[1:])
