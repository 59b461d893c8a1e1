"""Disables garbage collection while torch, or thousands of cases or records, are loaded."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collector() -> Iterator[None]:
    """What is made in here stays, and searching it for garbage takes up to half the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
