"""`mc2_harness.run`: turns an operator, cases and keywords into a command line."""

import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mc2_harness.cases.cells import format_cell
from mc2_harness.op_interface import SHIPPED_PACKAGE
from mc2_harness.op_interface.loading import registered_class, stop_if_loading
from mc2_harness.op_interface.operator import Operator
from mc2_harness.tools.python_run.process import OUR_FOLDER, FinishedRun, flag_words, run_command


def run(
    operator: type[Operator] | str, cases: Iterable[Mapping[str, object]] | None = None, **flags: object
) -> FinishedRun:
    """Runs the cases in a new process, and waits for it.

    A case maps parameters or columns to values. With None, the operator's own cases run.
    Each keyword is a flag of the command line. Raises ValueError if a flag or a case is refused.
    """
    stop_if_loading()
    words = [*operator_words(operator), *_case_words(cases)]
    words += [word for name, value in flags.items() for word in flag_words(name, value)]
    if flags.get("out") is None:
        words.append(f"--out={tempfile.mkdtemp(prefix='mc2-test-')}")
    return run_command(words)


def _case_words(cases: Iterable[Mapping[str, object]] | None) -> Iterator[str]:
    if cases is None:
        return
    cases = list(cases)
    if not cases or not all(isinstance(case, Mapping) and case for case in cases):
        raise ValueError("cases must be None, or a list of dicts such as [{'m': 33}], and none may be empty")
    for case in cases:
        yield "--set"
        yield from (f"{key}={format_cell(value)}" for key, value in case.items())


def operator_words(operator: type[Operator] | str) -> list[str]:
    if isinstance(operator, str):
        op = registered_class(operator)
        return [f"--op={operator}", *(_plugin_words(op) if op else [])]
    if not (isinstance(operator, type) and issubclass(operator, Operator)):
        raise ValueError(f"expected a subclass of Operator or an operator's name, not {operator!r}")
    # An inherited name would run the base class.
    if "name" not in vars(operator):
        raise ValueError(f'{operator.__name__} is not registered: put @register("Name") above it')
    return [f"--op={operator.name}", *_plugin_words(operator)]


def _plugin_words(op: type[Operator]) -> list[str]:
    """What makes the new process load the class."""
    if "<locals>" in op.__qualname__:
        raise ValueError(
            f"{op.__name__} is defined inside a function, where a new process cannot find it: "
            "move it to the top level of its file"
        )
    module = sys.modules.get(op.__module__)
    file = Path(getattr(module, "__file__", None) or "").absolute()
    if not file.is_file():
        raise ValueError(f"{op.__name__} is not defined in a file, so a new process cannot load it")
    if file.is_relative_to(OUR_FOLDER / SHIPPED_PACKAGE):
        return []
    name = getattr(getattr(module, "__spec__", None), "name", "")
    return [f"--plugin={name if _is_in_importable_package(name, file) else file}"]


def _is_in_importable_package(module: str, file: Path) -> bool:
    """Such a module is loaded by its name, so that its relative imports work."""
    package, dot, _ = module.partition(".")
    if package == SHIPPED_PACKAGE or not (dot or file.name == "__init__.py"):
        return False
    # Not sys.modules: pytest puts modules there that no import would find.
    spec = next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)
    return any(map(file.is_relative_to, (spec and spec.submodule_search_locations) or ()))
