"""The kernels that operators call by name: those of a --kernels file first, and then the device's."""

from collections.abc import Callable, Collection
from pathlib import Path

from mc2_harness.devices.device import Device, Kernel, MissingEntry
from mc2_harness.devices.python_files import import_file
from mc2_harness.errors import InputError, did_you_mean


class KernelSource:
    """Finds a kernel when it is first asked for, since some packages compile on import."""

    def __init__(self, device: Device, replacements: dict[str, Kernel]) -> None:
        self.replaced = frozenset(replacements)
        self._device = device
        self._found = dict(replacements)

    def find(self, name: str) -> Kernel:
        if name not in self._found:
            try:
                self._found[name] = self._device.find_kernel(name)
            except MissingEntry as missing:
                hint = did_you_mean(name, self.replaced)
                raise MissingEntry(f"{missing}.{hint}" if hint else missing) from None
        return self._found[name]

    def promises_graph(self, name: str) -> bool:
        """Whether it is this kernel's fault if it cannot be traced."""
        return name in self.replaced or self._device.promises_graph(name)


class Kernels:
    """What an operator's `fused` is given: each kernel is an attribute."""

    def __init__(
        self,
        find: Callable[[str], Kernel],
        chip: str | None,
        compile_: Callable[[Kernel], Kernel] | None = None,
    ) -> None:
        self.chip = chip
        self._find = find
        self._compile = compile_

    def in_graph(self, function: Kernel) -> Kernel:
        """For a kernel that is a class: marks the calls of its methods that graph scenes compile."""
        return self._compile(function) if self._compile else function

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("__"):
            raise AttributeError(name)
        found = self._find(name)
        vars(self)[name] = kernel = found if isinstance(found, type) else self.in_graph(found)
        return kernel


def read_replacements(path: Path, entries: Collection[str]) -> dict[str, Kernel]:
    """The functions of a --kernels file. An empty entry stands for an operator that may call any name."""
    if path.suffix != ".py":
        raise InputError(f"--kernels {path}: expected a Python file")
    try:
        module = import_file(path)
    except (Exception, SystemExit) as error:
        raise InputError(f"--kernels {path} does not load: {type(error).__name__}: {error}") from error
    functions = {name: value for name, value in vars(module).items() if callable(value)}
    if all(entries) and functions.keys().isdisjoint(entries):
        # Otherwise the device's own kernels would pass in the user's name.
        hint = next(filter(None, (did_you_mean(name, entries) for name in functions)), "")
        raise InputError(f"--kernels {path} defines no kernel that an operator calls.{hint}")
    return functions
