"""Real training under a pretended clock, so that a test decides who is faster."""

import dataclasses

from support import small

from narrowcast.train.state import TrainState


def pretend(monkeypatch, seconds):
    """`seconds(contract, record)` becomes each step's time."""
    step = TrainState.step

    def timed(self, batches):
        record = step(self, batches)
        return dataclasses.replace(record, seconds=seconds(self.contract, record) * (1 + record.step % 3 / 1000))

    monkeypatch.setattr(TrainState, "step", timed)


def favouring(name):
    return lambda contract, record: record.accumulation * (0.8 if name in contract.settings.values() else 1.0)


def ablate(corpus, folder, *options, **settings):
    out = folder / f"ablation-{len(list(folder.glob('ablation-*')))}"
    flags = small.flags(corpus, **{"steps": 12} | settings)
    return small.narrowcast("ablate", *flags, "--ledger", folder / "ledger", "--out", out, "--json", *options)
