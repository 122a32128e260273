"""`ablate`, `tune` and `bench`. Their timings mean nothing here, so only what they ran is checked."""

import torch
from support.small import narrowcast

from narrowcast.measure.bench import suite

AI = ("--body", "ai", "--size", "base")


def succeeds(*arguments):
    done = narrowcast(*arguments, "--json")
    assert done.status == 0, done.err + done.out
    return done.json


def test_an_ablation_of_the_whole_ai_body_fits_the_device_without_swapping(tmp_path):
    torch.cuda.reset_peak_memory_stats()
    done = narrowcast("ablate", *AI, "--steps", 6, "--out", "ablation", "--json")
    assert done.status == 0, done.err
    assert "do not fit in memory together" not in done.err
    record = done.json
    assert record["complete"]
    assert [(candidate["name"], candidate["valid"]) for candidate in record["candidates"]] == [
        ("bf16", True),
        ("fp8_delayed", True),
    ]
    assert not list(tmp_path.rglob("checkpoints/*"))
    assert torch.cuda.max_memory_allocated() < 80e9
    # The mock keeps its records to itself.
    assert record["id"] in narrowcast("evidence", "--json").out
    assert not (tmp_path / "evidence").exists()


def test_tune_times_each_site_and_writes_a_config_that_trains():
    shallow = (*AI, "--set", "layers=1", "--steps", 4)
    tuning = succeeds("tune", *shallow, "--candidates", "fp8_delayed", "--out", "tuned.toml")
    assert [set(site["seconds"]) for site in tuning["sites"][:7]] == [{"bf16", "fp8_delayed"}] * 7
    assert succeeds("train", "tuned.toml", "--set", "compile=false", "--out", "run")["finished"]


def test_bench_fills_every_section(monkeypatch):
    monkeypatch.setattr(suite, "WIDTHS", (2048, 4096))  # each width is compiled anew, and shows nothing new
    results = succeeds("bench", *AI, "--minutes", 60)
    assert {row["section"] for row in results["rows"]} >= {"cast", "linear", "recipes", "attention", "step"}
    assert [row for row in results["rows"] if row["failed"] or len(row["candidates"]) < 2] == []
