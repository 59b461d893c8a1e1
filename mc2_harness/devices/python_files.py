"""Imports the Python files that users give."""

import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from itertools import count
from pathlib import Path
from types import ModuleType


def importable_from(folder: Path) -> None:
    """As for a script, the modules beside a user's file come first."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def import_file(path: Path) -> ModuleType:
    """Runs the file once, also if another file imports it by its name."""
    path = path.resolve()
    importable_from(path.parent)
    name = next(name for name in (path.stem + "_" * extra for extra in count()) if _can_name(name, path))
    if name not in sys.modules:
        spec = importlib.util.spec_from_loader(name, loader := SourceFileLoader(name, str(path)))
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _can_name(name: str, path: Path) -> bool:
    """Whether no other module has this name."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) == str(path)
    found = importlib.util.find_spec(name) if name.isidentifier() else None
    return found is None or found.origin == str(path)
