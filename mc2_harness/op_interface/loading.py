"""Finds the operators: the shipped ones, those of installed packages, and those that --plugin names."""

import importlib
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, TypeVar

from mc2_harness.devices.python_files import import_file, importable_from
from mc2_harness.errors import InputError, did_you_mean
from mc2_harness.op_interface import SHIPPED_PACKAGE
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.mistakes import authors_frame, one_line
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.vetting import first_mistake

CANN_DEFECTS = Path(__file__).parents[2] / SHIPPED_PACKAGE / "cann_defects.toml"
"""The shipped waivers."""
ENTRY_POINT_GROUP = "mc2_test.operators"

_Class = TypeVar("_Class", bound=type[Operator])
_registered: list[tuple[str, type[Operator]]] = []
_is_loading = ContextVar("is_loading", default=False)


class _StopLoading(BaseException):
    """The rest of the plug-in's file is a script."""


class _Plugin(NamedTuple):
    classes: list[tuple[str, type[Operator]]]
    failure: str | None


def register(name: str) -> Callable[[_Class], _Class]:
    """A class decorator. `name` is what --op takes, and what the operator's workbook is called."""
    if not isinstance(name, str):
        raise TypeError('register takes the name of the operator: write @register("Name")')

    def add(op: _Class) -> _Class:
        op.name = name
        _registered.append((name, op))
        return op

    return add


def registered_class(name: str) -> type[Operator] | None:
    """The latest class that this process has registered under the name. It imports nothing."""
    return dict(_registered).get(name)


def is_shipped(op: type[Operator]) -> bool:
    return op.__module__.startswith(f"{SHIPPED_PACKAGE}.") and op in _shipped_classes()


def stop_if_loading() -> None:
    """For calls that start a run. In a plug-in's own file they would load that file again, without end."""
    if _is_loading.get():
        raise _StopLoading


class Operators(Mapping[str, type[Operator]]):
    """The usable operators by name, and what is wrong with the others."""

    def __init__(self, usable: Mapping[str, type[Operator]], problems: Mapping[str, str]) -> None:
        self._usable = dict(sorted(usable.items()))
        others = {name: op for op in usable.values() for name in class_extras_of(op).other_names}
        self.by_any_name = others | self._usable
        """With the operators' other names, which can be looked up but are not listed."""
        self.problems = problems
        """One line for each broken operator by its name, and for each plug-in that does not load."""

    def __getitem__(self, name: str) -> type[Operator]:
        return self.by_any_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._usable)

    def __len__(self) -> int:
        return len(self._usable)

    def may_have(self, name: str) -> bool:
        """Whether it is an operator, or may be one of a broken plug-in."""
        return name in self or self.problem_of(name) is not None

    def problem_of(self, name: str) -> str | None:
        """Why an operator is missing, if a broken plug-in may be the cause."""
        failures = (line for key, line in self.problems.items() if key.startswith("plug-in "))
        return None if name in self else self.problems.get(name) or next(failures, None)


def operator_called(name: str, operators: Operators) -> type[Operator]:
    if name not in operators:
        hint = did_you_mean(name, operators) or " `mc2-test ops` lists them."
        raise InputError(operators.problem_of(name) or f"no operator is called {name!r}.{hint}")
    return operators[name]


def load_operators(plugins: Sequence[str] = ()) -> Operators:
    """Each plug-in is a Python file or the name of a module."""
    usable = {op.name: op for op in _shipped_classes()}
    problems: dict[str, str] = {}
    installed = sorted({point.module for point in entry_points(group=ENTRY_POINT_GROUP)})
    for source in (*installed, *plugins):
        if source.endswith(".py") and not Path(source).is_file():
            raise InputError(f"--plugin {source}: no such file")
        classes, failure = _load(Path(source).resolve() if source.endswith(".py") else source)
        if failure:
            problems[f"plug-in {source}"] = f"plug-in {source} {failure}"
        for name, op in classes:
            if usable.get(name) is op:
                continue
            if name in usable or name in problems:
                if source in plugins:  # otherwise the other would be tested in this one's name
                    usable.pop(name, None)
                problems[name] = (
                    f"plug-in {source}: {op.__name__} is registered as {name}, which is already in use"
                )
            elif mistake := first_mistake(op, name):
                problems[name] = f"plug-in {source}: {mistake}"
            else:
                usable[name] = op
    return Operators(usable, problems)


def _shipped_package() -> ModuleType:
    """An unrelated package of the same name may come first on the search path."""
    spec = find_spec(SHIPPED_PACKAGE)
    if spec and spec.origin and Path(spec.origin).with_name("registry.py").is_file():
        return importlib.import_module(SHIPPED_PACKAGE)
    spec = spec_from_file_location(
        SHIPPED_PACKAGE, Path(__file__).parents[2] / SHIPPED_PACKAGE / "__init__.py"
    )
    assert spec and spec.loader
    sys.modules[SHIPPED_PACKAGE] = package = module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


@cache
def _shipped_classes() -> list[type[Operator]]:
    """Those of each family's folder, and of single files called aclnn_*.py."""
    for module in pkgutil.iter_modules(_shipped_package().__path__):
        if module.ispkg or module.name.startswith("aclnn_"):
            importlib.import_module(f"{SHIPPED_PACKAGE}.{module.name}")
    shipped: dict[str, type[Operator]] = {}
    for name, op in _registered:
        if op.__module__.startswith(f"{SHIPPED_PACKAGE}.") and shipped.setdefault(name, op) is not op:
            raise InputError(f"{op.__name__} is registered as {name}, which is already in use")
    return list(shipped.values())


@cache
def _load(source: Path | str) -> _Plugin:
    known, failure, members = len(_registered), None, list[object]()
    token = _is_loading.set(True)
    try:
        with suppress(_StopLoading), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Field name .* shadows")  # vetting says it better
            members += vars(import_file(source) if isinstance(source, Path) else _import(source)).values()
    except (Exception, SystemExit) as error:
        frame = authors_frame(error)
        place = f" at line {frame.lineno} of {Path(frame.filename).name}, `{frame.line}`" if frame else ""
        failure = f"does not load{place}: {one_line(error)}"
    finally:
        _is_loading.reset(token)
    # A module that was imported before registers nothing now.
    classes = [
        (name, op)
        for index, (name, op) in enumerate(_registered)
        if index >= known or any(op is each for each in members) or op.__module__.startswith(f"{source}.")
    ]
    if not classes and not failure:
        failure = 'registers no operator: put @register("Name") above its class'
    return _Plugin(classes, failure)


def _import(module: str) -> object:
    importable_from(Path.cwd())
    return importlib.import_module(module)
