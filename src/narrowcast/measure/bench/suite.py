"""Which rows a benchmark has, running them within a time limit, and their table."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from narrowcast.backends.device import find_device
from narrowcast.errors import first_line
from narrowcast.hardware import Device
from narrowcast.measure.bench import cases, peer
from narrowcast.measure.bench.timing import Candidates, Timing, interleave
from narrowcast.measure.synthetic import synthetic_contract
from narrowcast.messages import say
from narrowcast.recipes import RECIPES
from narrowcast.tables import table
from narrowcast.train.process import engine, set_up

WIDTHS = (512, 1024, 2048, 4096, 8192)
TOKENS_ON_GPU, TOKENS_ON_CPU = 16_384, 128
RECIPES_ON_CPU = (2048, 1024)
"""Tokens, and width."""
WIDEST_GRAPHED = 1024
"""A wider body's kernels outlast their launches."""


@dataclass(frozen=True)
class Case:
    section: str
    name: str
    build: Callable[[], Candidates]


@dataclass(frozen=True)
class Row:
    section: str
    name: str
    candidates: Sequence[Timing] = ()
    note: str = ""
    failed: bool = False


@dataclass(frozen=True)
class Results:
    device: Device
    engine: dict[str, str]
    fp8_backend: str
    rows: list[Row]

    @property
    def ok(self) -> bool:
        return not any(row.failed for row in self.rows)

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def as_text(self) -> str:
        lines = [
            (row.section, row.name, t.name, f"{1e3 * t.seconds:.3f}", f"{t.speedup:.2f}×", f"{t.low:.2f}–{t.high:.2f}")
            for row in self.rows
            for t in row.candidates
        ]
        versions = ", ".join(f"{name} {number}" for name, number in self.engine.items())
        heading = f"{self.device.model}; {versions}\nFP8 is {self.fp8_backend} here."
        notes = [f"{row.section} {row.name}: {row.note}" for row in self.rows if row.note]
        return "\n".join([heading, "", table(["", "work", "candidate", "ms", "speedup", "quartiles"], lines), *notes])


def run_suite(where: str, sections: Sequence[str], bodies: Sequence[str], size: str | None, seconds: float) -> Results:
    deadline, device = time.monotonic() + seconds, find_device(where)
    set_up(torch.device(device.name), deterministic=False)
    rows, longest = [], dict.fromkeys(sections, 0.0)
    for case in (case for case in _cases(device, bodies, size) if case.section in sections):
        started = time.monotonic()
        if started + longest[case.section] >= deadline:
            rows.append(Row(case.section, case.name, note="skipped for lack of time; raise --minutes"))
            continue
        say(f"timing {case.section} {case.name}")
        rows.append(_measure(case, torch.device(device.name)))
        torch.compiler.reset()
        gc.collect()
        longest[case.section] = max(longest[case.section], time.monotonic() - started)
    versions = engine() | ({peer.NAME: version(peer.NAME)} if peer.installed() else {})
    return Results(device, versions, "emulated" if device.why_not_recipe(RECIPES["fp8"]) else "native", rows)


def _cases(device: Device, bodies: Sequence[str], size: str | None) -> Iterator[Case]:
    """What needs no compiling comes first, and then the widest steps, so that a time limit costs the least."""
    tokens = TOKENS_ON_GPU if device.is_gpu else TOKENS_ON_CPU
    contracts = [synthetic_contract({"body": body} | ({"size": size} if size else {}), device) for body in bodies]
    squares = [(tokens, width, width) for width in WIDTHS]

    def linear(tokens: int, inputs: int, outputs: int, compiled: bool = False) -> Case:
        name = f"{inputs}×{outputs}, {tokens} tokens, {'compiled' if compiled else 'eager'}"
        return Case("linear", name, partial(cases.linear, device, tokens, inputs, outputs, compiled))

    yield from (Case("cast", f"{tokens}×{width}", partial(cases.cast, device, tokens, width)) for width in WIDTHS[::2])
    yield from (linear(*shape) for shape in [(2048, 256, 1024), *squares])
    count, width = (tokens, WIDTHS[-2]) if device.is_gpu else RECIPES_ON_CPU
    yield Case("recipes", f"{width}×{width}, {count} tokens, eager", partial(cases.recipes, device, count, width))
    for contract in contracts:
        if len(cases.attention_kinds(contract)) > 1:
            yield Case("attention", f"{contract.body} {contract.size}", partial(cases.attention, contract))
    for contract in sorted(contracts, key=lambda contract: -contract.model.width):
        yield Case("step", f"{contract.body} {contract.size}", partial(cases.step, contract))
    if device.is_gpu and device.triton:
        for contract in (contract for contract in contracts if contract.model.width <= WIDEST_GRAPHED):
            yield Case("step", f"{contract.body} {contract.size}, graphed", partial(cases.graphs, contract))
        yield from (linear(*shape, compiled=True) for shape in squares)


def _measure(case: Case, device: torch.device) -> Row:
    try:
        candidates, note = dict(case.build()), ""
        try:
            candidates.get(peer.NAME, lambda: None)()
        except Exception as error:  # whatever stops another library should not cost us the row
            del candidates[peer.NAME]
            note = f"{peer.NAME} failed: {first_line(error)}"
        return Row(case.section, case.name, interleave(candidates, device), note)
    except RuntimeError as error:  # running out of memory, above all
        return Row(case.section, case.name, note=f"failed: {first_line(error)}", failed=True)
