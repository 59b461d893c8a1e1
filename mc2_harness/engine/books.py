"""Reads the rows that the flags choose. Imports no torch, so a wrong file or sheet is reported at once."""

from collections.abc import Sequence
from pathlib import Path

from mc2_harness.cases.case import Case
from mc2_harness.cases.workbook import find_workbooks, read_rows
from mc2_harness.errors import InputError

Books = dict[Path, list[Case]]


def read_books(paths: Sequence[Path], sheet: str | None, numbers: Sequence[int]) -> Books:
    """`numbers` holds no case number, one, or the first and the last."""
    bounds = [numbers[0], numbers[-1]] if numbers else []
    books = {path: read_rows(path, sheet, *bounds) for path in dict.fromkeys(find_workbooks(paths))}
    if not any(books.values()):
        raise InputError(f"no cases in {', '.join(map(str, paths))}")
    return books
