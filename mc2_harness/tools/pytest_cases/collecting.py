"""Turns the mark `mc2` into one parameter for each case. It imports torch only for an operator's class."""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from mc2_harness.cases.cells import format_cell
from mc2_harness.cases.choosing import named, spans_in
from mc2_harness.engine.books import read_books
from mc2_harness.errors import InputError
from mc2_harness.tools.pytest_cases.source import Wanted
from mc2_harness.tools.python_run.process import flag_words

_FILE_FLAGS = ("kernels", "plugin", "waivers")
# pytest chooses the cases, and each must get its result.
_NOT_HERE = ("xlsx", "op", "set", "shard", "x", "stop_on_failure", "rerun_failed", "resume")
_numbers = count(1)


class Request(NamedTuple):
    """One test's case. Tests with the same flags share a launch."""

    wanted: Wanted
    flags: tuple[str, ...]
    plugins: tuple[str, ...]
    fingerprint: str | None = None


def parameters(folder: Path, source: Any, cases: Sequence[Any] | None = None, **flags: Any) -> list[Any]:
    """`folder` is the test file's, where its paths start. The other arguments are the mark's."""
    if refused := flags.keys() & _NOT_HERE:
        raise InputError(f"it takes no {', '.join(sorted(refused))}")
    if cases is not None and isinstance(source, str | PathLike) and (folder / source).exists():
        cases, flags["num"] = None, cases
    marks = flags.pop("marks", {})
    flags = {name: _located(folder, value) if name in _FILE_FLAGS else value for name, value in flags.items()}
    plugins = flag_words("plugin", flags.pop("plugin", None))
    found = list(_rows(folder / source, flags) if cases is None else _listed(source, cases, plugins))
    if not found:
        raise InputError("it has no cases")
    if unknown := marks.keys() - {name for name, *_ in found}:
        raise InputError(f"these keys of marks are not case names: {', '.join(sorted(unknown))}")
    words = tuple(word for name in sorted(flags) for word in flag_words(name, flags[name]))
    return [
        pytest.param(
            Request(wanted, words, tuple(plugins), fingerprint),
            id=name,
            marks=[*own, *_list(marks.get(name))],
        )
        for name, wanted, fingerprint, own in found
    ]


_Found = tuple[str, Wanted, str | None, Collection[Any]]


def _rows(path: Path, flags: dict[str, Any]) -> Iterator[_Found]:
    """It removes the flags that choose cases."""
    sheets, numbers = (list(map(str, _list(flags.pop(name, None)))) for name in ("sheet", "num"))
    patterns = [flags.pop(name) for name in ("k", "grep") if name in flags]
    # A folder's CSV files cannot be told from results without the operators.
    books = read_books(
        [path], sheets, spans_in(numbers), lambda name: not re.search("_(result|determin)$", name)
    )
    cases = [case for book in books.values() for sheet in book for case in sheet.cases]
    for warning in (warning for book in books.values() for sheet in book for warning in sheet.warnings):
        warnings.warn(warning, stacklevel=1)
    for pattern in patterns:
        cases = named(cases, pattern)
    for case in cases:
        origin = case.origin
        name = "-".join([*[case.op] * (len(books) > 1), *[origin.sheet] * (len(sheets) > 1), case.name])
        wanted = Wanted(op=case.op, workbook=origin.workbook, sheet=origin.sheet, number=origin.number)
        yield name, wanted, case.fingerprint, ()


def _listed(operator: Any, cases: Sequence[Any], plugins: list[str]) -> Iterator[_Found]:
    """It adds the plug-in that defines a class."""
    if not isinstance(operator, str):
        from mc2_harness.tools.python_run.function import operator_words

        plugins += operator_words(operator)[1:]
        operator = operator.name
    for entry in cases:
        case, name = entry, None
        marks: Collection[Any] = ()
        if isinstance(entry, type(pytest.param(None))):
            [case], marks, name = entry
        if not (isinstance(case, Mapping) and case):
            raise InputError(f"found {case!r}, expected a dict such as {{'m': 33}}")
        words = tuple(f"{key}={format_cell(value)}" for key, value in case.items())
        name = name or case.get("case_name") or "-".join(words)
        yield str(name), Wanted(op=operator, sheet="set", number=next(_numbers), words=words), None, marks


def _located(folder: Path, value: Any) -> Any:
    """A plug-in may be a module's name."""
    if isinstance(value, list | tuple):
        return [_located(folder, each) for each in value]
    return (folder / value).resolve() if value and Path(value).suffix in (".py", ".toml") else value


def _list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
