import json

import tokenizers

from narrowcast.contract.settings import Inputs
from narrowcast.data.cache import open_corpus
from narrowcast.data.tokenizer import load_tokenizer


def opened(*names, vocab=None, **settings):
    inputs = Inputs(**settings)
    tokenizer = load_tokenizer(inputs.tokenizer)
    return open_corpus([str(name) for name in names], inputs, tokenizer, vocab or tokenizer.vocab)


def text_of(*names, **settings):
    return opened(*names, **settings).tokens.tobytes().decode()


def json_lines(texts, field="text", **options):
    return "".join(json.dumps({"id": n, field: text}, **options) + "\n" for n, text in enumerate(texts))


def learn_tokenizer(text, path, size=300):
    """A small byte-level BPE, saved as a classifier's would be: with truncation and padding on."""
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator([text], size, special_tokens=["<|endoftext|>"], show_progress=False)
    model.enable_truncation(16)
    model.enable_padding(length=16)
    model.save(str(path))
    model.no_truncation()
    model.no_padding()
    return model
