"""A corpus as one stream of tokens."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from narrowcast.contract.contract import Content
from narrowcast.contract.settings import Inputs
from narrowcast.data.builtin import builtin_texts
from narrowcast.errors import one_of
from narrowcast.text import read_small_text

MAX_FILE_BYTES = 2**30
Tokens = NDArray[np.integer]


@dataclass(frozen=True)
class Corpus:
    tokens: Tokens
    content: Content


def open_corpus(inputs: Inputs) -> Corpus:
    one_of("tokenizer", inputs.tokenizer, ["bytes"])
    texts = [read_small_text(Path(name), MAX_FILE_BYTES) for name in inputs.data] or builtin_texts()
    stream = "\n\n".join(texts).encode()
    content = Content(dataset=hashlib.sha256(stream).hexdigest(), tokens=len(stream), tokenizer="bytes", vocab=256)
    return Corpus(np.frombuffer(stream, np.uint8), content)
