"""The corpus that is always at hand: the documentation and source text of this Python's standard library."""

import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path


def builtin_texts() -> Iterator[str]:
    if find_spec("pydoc_data") is not None:
        from pydoc_data.topics import topics

        yield from (topics[name] for name in sorted(topics))
    # Generated files hold this machine's paths, which would make the corpus differ between equal Pythons.
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for path in sources:
        if path.name != "sitecustomize.py":
            yield path.read_text("utf-8", errors="replace")
