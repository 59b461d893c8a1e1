"""The cpu device's kernels, under the names of their NPU entries."""

import importlib
import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from threading import Lock

from mc2_harness.devices.cpu_kernels.registration import register
from mc2_harness.devices.device import Kernel
from mc2_harness.devices.entries import ENTRIES

# torch refuses to register a name twice.
_registering = Lock()


class _Library(Mapping[str, Kernel]):
    def __getitem__(self, entry: str) -> Kernel:
        with _registering:
            return _load(entry)

    def __iter__(self) -> Iterator[str]:
        return iter(ENTRIES)

    def __len__(self) -> int:
        return len(ENTRIES)


def kernels() -> Mapping[str, Kernel]:
    """The entries of the families that are loaded. Each is imported when it is first looked up."""
    return _Library()


@cache
def _load(entry: str) -> Kernel:
    """A generator becomes an operator of `torch.ops.mc2_cpu`. Anything else is called as it is."""
    found: Kernel = getattr(importlib.import_module(ENTRIES[entry].cpu_module), entry)
    return register(found) if inspect.isgeneratorfunction(found) else found
