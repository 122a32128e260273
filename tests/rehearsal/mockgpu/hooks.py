"""Changing a module as soon as it has been imported, without being the one to import it."""

import sys
from collections import defaultdict
from importlib.machinery import PathFinder

_waiting = defaultdict(list)


def after_import(name, change):
    """Call `change(module)` before the import statement that asks for it returns."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _waiting[name].append(change)


class _Finder:
    """Finds a module as Python would, and adds the changes to its loader."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in _waiting else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            for change in _waiting.pop(name, ()):
                change(module)

        spec.loader.exec_module = execute_and_change
        return spec
