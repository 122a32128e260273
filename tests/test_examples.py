"""The examples, and the Python in the README and the docs, run as written."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support import hf

import narrowcast as nc

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("name", "kind"), [("plain_loop", "mixtral"), ("trainer", "gpt2"), ("lora", "llama")])
def test_an_example_runs_narrow(name, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, "--model", str(hf.saved(kind, tmp_path / "model")), "--steps", "2"])
    precision = runpy.run_path(str(ROOT / f"examples/{name}.py"))["precision"]
    assert precision.commits == 2
    assert all(
        [(n, "e4m3" in label) for label, n in site["output"].items()] == [(2, True)]
        for site in precision.calls().values()
    )


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("convert", "recipes", "memory", "tuning", "planning"))]
)
def test_each_snippet_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    for snippet in snippets:
        model = hf.model("llama")
        given = {"torch": torch, "nc": nc, "model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        exec(snippet, given | {"batch": hf.TOKENS})
