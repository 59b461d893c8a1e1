"""Spares the commands that hold thousands of rows or records from Python's collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collector() -> Iterator[None]:
    """Rows and records form no cycles, and searching them for some takes up to half the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
