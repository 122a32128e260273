"""A rehearsal's timings are made up, so every ledger that it opens lies inside its own cache instead."""

import os
from pathlib import Path


def confine(module):
    construct = module.Ledger.__init__

    def construct_in_cache(self, path, *others, **options):
        root = Path(os.environ["XDG_CACHE_HOME"], "ledgers").resolve()
        path = Path(path).resolve()
        construct(self, path if path.is_relative_to(root) else root / path.relative_to("/"), *others, **options)

    module.Ledger.__init__ = construct_in_cache
