"""What the fine-tuning examples share: a pretrained model, and windows of text for it."""

import argparse
import pydoc_data.topics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel


def model_and_windows(description: str, dtype: torch.dtype) -> tuple[PreTrainedModel, torch.Tensor]:
    """Two windows of 64 tokens for each step."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=10)
    given = parser.parse_args()
    text = given.text.read_text("utf-8") if given.text else "\n".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(given.model)(text, verbose=False).input_ids)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype).train()
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokens.unfold(0, 64, 64)[: 2 * given.steps]
