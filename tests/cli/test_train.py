import hashlib
import json
import math
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from support.small import contents, flags, metrics, narrowcast

from narrowcast.contract.bodies import BODIES


@pytest.mark.parametrize("body", BODIES)
def test_a_run_leaves_its_contract_metrics_and_checkpoint(body, corpus, tmp_path):
    options = [*flags(corpus, validate_every=4), "--body", body, "--accumulation", "1,2,4", "--json"]
    done, resolved = narrowcast("train", *options, "--out", tmp_path), narrowcast("resolve", *options).json
    assert (done.status, done.json["steps"], done.json["valid"]) == (0, 6, True)
    assert done.json["val_loss"] < math.log(256) - 0.2
    assert all(word in done.err for word in ("loss", "tokens/s", "left", "emulated"))

    stored = json.loads((tmp_path / "contract.json").read_text())
    assert done.json["identity"] == resolved["identity"] == stored["identity"]
    assert stored["sites"] == resolved["sites"]
    lines = metrics(tmp_path)
    assert [(line["step"], line["accumulation"], line["tokens"]) for line in lines] == [
        (step, tier, 48 * tier) for step, tier in enumerate([1, 1, 2, 2, 4, 4], 1)
    ]
    assert [line["step"] for line in lines if "val_loss" in line] == [4, 6]
    assert all(line["seconds"] > 0 and line["grad_norm"] > 0 and not line["skipped"] for line in lines)

    folder = tmp_path / "checkpoints" / "step-000006"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert stored["format"] == manifest["format"] == 1
    for path in folder.glob("*.safetensors"):
        assert manifest["files"][path.name]["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert sum(x.numel() for x in load_file(folder / "model.safetensors").values()) == resolved["parameters"]


def test_a_run_is_repeatable_and_its_seed_matters(corpus, tmp_path):
    runs = [
        narrowcast("train", *flags(corpus, seed=seed), "--out", tmp_path / str(n), "--json")
        for n, seed in enumerate([0, 0, 1])
    ]
    assert runs[0].json["val_loss"] == runs[1].json["val_loss"] != runs[2].json["val_loss"]


def test_with_no_options_it_reads_the_built_in_corpus_into_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [narrowcast("train", *flags(None)[2:]).status for _ in range(2)] == [0, 0]
    assert len(list(tmp_path.glob("runs/edge-*/contract.json"))) == 2


def test_a_diverging_run_exits_1_with_strict_json(corpus, tmp_path):
    done = narrowcast("train", *flags(corpus, lr=1e30, steps=20), "--out", tmp_path, "--json")
    assert (done.status, done.json["valid"]) == (1, False)


def test_sample_continues_what_the_run_learned(tmp_path):
    text = tmp_path / "cycle.txt"
    text.write_text("abcdefg " * 500)
    assert (
        narrowcast("train", *flags(text, body="moe", steps=100, lr=0.005, layers=1), "--out", tmp_path / "run").status
        == 0
    )
    greedy = narrowcast("sample", tmp_path / "run", "--prompt", "abc", "--tokens", 29, "--temperature", 0)
    assert greedy.out == "abcdefg " * 4 + "\n"
    hot = [
        narrowcast("sample", tmp_path / "run", "--tokens", 30, "--temperature", 50, "--seed", s).out for s in (1, 1, 2)
    ]
    assert hot[0] == hot[1] != hot[2]
    assert narrowcast("sample", tmp_path).status == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--body", "swfit"], "Did you mean swift?"),
        (["--set", "sede=1"], "Did you mean seed?"),
        (["--body", "swift", "--attention", "packed_fp4"], "Use --attention flash."),
        (["--body", "ai", "--backend", "native"], "Use backend auto or emulated"),
        (["--data", "absent.txt"], "absent.txt"),
        (["absent.toml"], "absent.toml"),
        (["--steps", "3"], "disagree"),
        (["--resume"], "no run to resume"),
        (["--parent", "absent"], "absent is not a run"),
    ],
)
def test_bad_input_exits_2_before_any_work(options, message, corpus, tmp_path):
    done = narrowcast("train", *flags(corpus), *options, "--out", tmp_path / "run")
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err
    assert not (tmp_path / "run").exists()


def test_a_folder_that_holds_a_run_is_left_alone(corpus, tmp_path):
    narrowcast("train", *flags(corpus), "--out", tmp_path)
    before = contents(tmp_path)
    done = narrowcast("train", *flags(corpus), "--out", tmp_path)
    assert done.status == 2
    assert "already holds a run" in done.err
    assert before == contents(tmp_path)


def test_resolve_shows_every_setting_with_its_source_and_every_site(corpus):
    text = narrowcast("resolve", "--data", corpus, "--body", "ai", "--device", "cpu", "--seed", 5).out
    rows = {line.split()[0]: line.split()[1:] for line in text.splitlines() if line}
    assert rows["seed"] == ["5", "flag"]
    assert rows["linear"] == ["fp8_delayed", "body", "ai:", "a", "reported", "prior"]
    assert rows["model.layers.1.mlp.down_proj"][1:3] == ["fp8_delayed", "emulated"]


def test_help_does_not_wait_for_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "narrowcast", "train", "--help"], capture_output=True
    )
    assert b"--accumulation" in done.stdout
    assert b"narrowcast.contract" in done.stderr
    assert b"torch" not in done.stderr


def test_a_users_own_file_is_not_written_over(corpus, tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    assert "would write over" in narrowcast("train", *flags(corpus), "--out", tmp_path).err
    assert contents(tmp_path) == {tmp_path / "tokenizer.json": b"mine"}


@pytest.mark.parametrize("options", [["--compile"], ["--seed", "abc"], ["--bogus"]])
def test_every_refusal_answers_in_json_if_asked(options, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    done = narrowcast("train", *flags(corpus), *options, "--out", tmp_path / "run", "--json")
    assert (done.status, list(done.json), (tmp_path / "run").exists()) == (2, ["error"], False)
