"""The kernels that operators call by name: the device's, unless a --kernels file replaces them."""

import importlib.util
import sys
from collections.abc import Collection
from pathlib import Path

from mc2_harness.cases.errors import InputError, did_you_mean
from mc2_harness.devices.device import Device, Kernel, MissingEntry


class Kernels:
    def __init__(self, device: Device, replacements: dict[str, Kernel]) -> None:
        self.chip = device.chip
        self.replaced = frozenset(replacements)
        self._device = device
        vars(self).update(replacements)

    def load(self, entry: str) -> None:
        """Makes an entry an attribute. Some packages compile on import, so none is loaded before it is needed."""
        if entry not in vars(self):
            setattr(self, entry, self._device.find_kernel(entry))

    def __getattr__(self, entry: str) -> Kernel:
        raise MissingEntry(f"{entry} is not the operator's entry")


def read_replacements(path: Path, entries: Collection[str]) -> dict[str, Kernel]:
    """The functions of a --kernels file that bear an entry's name."""
    spec = importlib.util.spec_from_file_location("mc2_user_kernels", path)
    if spec is None or spec.loader is None:
        raise InputError(f"--kernels {path}: expected a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"--kernels {path} does not load: {type(error).__name__}: {error}") from error
    functions = {name: value for name, value in vars(module).items() if callable(value)}
    replacements = {name: function for name, function in functions.items() if name in entries}
    if not replacements:
        # Otherwise the device's own kernels would pass in the user's name.
        hint = next(filter(None, (did_you_mean(name, entries) for name in functions)), "")
        raise InputError(f"--kernels {path} defines no kernel that an operator calls.{hint}")
    return replacements
