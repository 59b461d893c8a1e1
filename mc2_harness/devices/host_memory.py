"""Settings of glibc's allocator."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_PERTURB = -1, -3, -6
_mallopt = ctypes.CDLL(None).mallopt


def keep_freed_memory() -> None:
    """Otherwise most temporaries are fresh pages, which small cases spend much of their time faulting in."""
    _mallopt(_M_MMAP_THRESHOLD, 16 << 20)
    _mallopt(_M_TRIM_THRESHOLD, 32 << 20)


@contextmanager
def allocations_filled_with(byte: int) -> Iterator[None]:
    # glibc fills with the inverse of the lowest byte, and takes 0 to mean no filling.
    _mallopt(_M_PERTURB, byte ^ 0x1FF)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)
