"""The kernels that operators call by name: the device's, unless a --kernels file replaces them."""

import importlib.util
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from mc2_harness.devices.device import Device, Kernel, MissingEntry
from mc2_harness.errors import InputError, did_you_mean


class Kernels:
    def __init__(self, device: Device, replacements: dict[str, Kernel]) -> None:
        self.chip = device.chip
        self.replaced = frozenset(replacements)
        self._device = device
        self._compile: Callable[[Kernel], Kernel] = lambda kernel: kernel
        vars(self).update(replacements)

    def load(self, entry: str) -> None:
        """Makes an entry an attribute. Some packages compile on import, so none is loaded early."""
        if entry not in vars(self):
            setattr(self, entry, self._device.find_kernel(entry))

    def compiled_by(self, compile_: Callable[[Kernel], Kernel], entry: str) -> "Kernels":
        """These kernels for a graph scene."""
        kernels = Kernels(self._device, {})
        vars(kernels).update(vars(self), _compile=compile_)
        if not isinstance(kernel := getattr(self, entry), type):
            setattr(kernels, entry, compile_(kernel))
        return kernels

    def in_graph(self, function: Kernel) -> Kernel:
        """For an entry that is a class: marks the calls of its methods that graph scenes compile."""
        return self._compile(function)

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
    except (Exception, SystemExit) as error:
        raise InputError(f"--kernels {path} does not load: {type(error).__name__}: {error}") from error
    functions = {name: value for name, value in vars(module).items() if callable(value)}
    replacements = {name: function for name, function in functions.items() if name in entries}
    if not replacements:
        # Otherwise the device's own kernels would pass in the user's name.
        hint = next(filter(None, (did_you_mean(name, entries) for name in functions)), "")
        raise InputError(f"--kernels {path} defines no kernel that an operator calls.{hint}")
    return replacements
