"""Finds the torch.distributed group behind the communicator name (`hcom`) that a kernel is given."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# A group that is destroyed must be able to close its connections.
_groups: WeakValueDictionary[str, ProcessGroup] = WeakValueDictionary()


def register_group(name: str, group: ProcessGroup) -> None:
    _groups[name] = group


def process_group(name: str) -> ProcessGroup:
    """The torch.distributed group of the communicator called `name`."""
    if name not in _groups:
        known = ", ".join(map(repr, _groups)) or "none"
        raise LookupError(f"no communicator is called {name!r} (this rank has: {known})")
    return _groups[name]
