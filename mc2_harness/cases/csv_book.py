"""A workbook in a CSV file. If it has several sheets, its column `sheet` names each row's."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mc2_harness.cases.cells import Raw
from mc2_harness.cases.names import FIRST_SHEET, OPTIONAL_SHEETS, column_name
from mc2_harness.cases.text_files import read_table
from mc2_harness.cases.xlsx import (
    MAX_FILE_MB,
    MAX_ROWS,
    Grid,
    Stored,
    Unreadable,
    no_such_sheet,
    stored_value,
)
from mc2_harness.errors import InputError

SHEET_COLUMN = "sheet"

# A spreadsheet would run such text as a formula. It gets an apostrophe in front, which reading removes.
_LIKE_A_FORMULA = re.compile(r"'*[=+@-]")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_FRACTION = re.compile(r"-?(0|[1-9][0-9]{0,6})\.[0-9]{0,7}[1-9]")


def is_csv(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def read_grid(path: Path, sheet: str | None) -> Grid:
    grids = {grid.sheet: grid for grid in read_grids(path)}
    if sheet in OPTIONAL_SHEETS and sheet not in grids:
        # A file cannot show a sheet that has no rows.
        return Grid(sheet, {1: {1: "case_name"}}, [], False, {})
    if sheet is not None and sheet not in grids:
        raise no_such_sheet(path, sheet, list(grids))
    return grids[sheet or (FIRST_SHEET if FIRST_SHEET in grids else next(iter(grids)))]


def read_grids(path: Path) -> list[Grid]:
    """Each sheet has the header and its own rows, which keep their places in the file."""
    if path.is_file() and path.stat().st_size > MAX_FILE_MB << 20:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_MB} MB")
    table = read_table(
        path, lambda line: re.search(r"(?<!\w)_?case_name_?(?!\w)", column_name(line.replace("\t", ",")))
    )
    top = next((line for line, cells in enumerate(table, 1) if "case_name" in map(column_name, cells)), 0)
    if not top:
        return [Grid(FIRST_SHEET, dict(enumerate(map(_stored_row, table[:MAX_ROWS]), 1)), [], False, {})]
    columns = list(map(column_name, table[top - 1]))
    above = dict(enumerate(map(_stored_row, table[:top]), 1))
    sheets: dict[str, dict[int, dict[int, Stored]]] = {}
    for line, cells in enumerate(table[top:], top + 1):
        if not (row := _fitted_row(cells, columns)) or row == above[top]:
            continue
        if line > MAX_ROWS:
            raise InputError(f"{path}: row {line} is past the limit of {MAX_ROWS:,}")
        name = row.pop(columns.index(SHEET_COLUMN) + 1, None) if SHEET_COLUMN in columns else None
        sheets.setdefault(FIRST_SHEET if name is None else str(name), {})[line] = row
    return [
        Grid(name, above | rows, [], False, {other: False for other in sheets if other != name})
        for name, rows in (sheets or {FIRST_SHEET: {}}).items()
    ]


def _fitted_row(cells: Sequence[str], columns: Sequence[str]) -> dict[int, Stored]:
    """People type lists without quotes. If a row is still too long, its cells may be misplaced."""
    joined: list[str] = []
    for cell in cells:
        if (
            joined
            and joined[-1].startswith(("[", "("))
            and _is_open(joined[-1])
            and len(cells) > len(columns)
        ):
            joined[-1] += f",{cell}"
        else:
            joined.append(cell)
    row = _stored_row(joined)
    if max(row, default=0) > len(columns) or (len(joined) < len(cells) and _is_open(joined[-1])):
        row[columns.index("case_name") + 1] = Unreadable(
            f"this row has {len(cells)} cells, and the header {len(columns)}. "
            "Put quotes around a cell that holds the separator"
        )
    return row


def _is_open(text: str) -> bool:
    return text.count("[") + text.count("(") > text.count("]") + text.count(")")


def _stored_row(cells: Sequence[str]) -> dict[int, Stored]:
    values = (_stored(cell.strip()) for cell in cells)
    return {index: value for index, value in enumerate(values, 1) if value is not None}


def _stored(text: str) -> Stored | None:
    """Numbers are stored as a spreadsheet stores them, so that a row is the same case in both formats."""
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text)
    if _FRACTION.fullmatch(text):
        return float(text)
    return stored_value(text.removeprefix("'") if _LIKE_A_FORMULA.match(text) else text, "s")


def csv_content(lines: Iterable[Sequence[Raw]]) -> bytes:
    """With a byte order mark, without which Excel reads UTF-8 as the local encoding."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and _LIKE_A_FORMULA.match(cell) else cell for cell in line]
        for line in lines
    )
    return text.getvalue().encode("utf-8-sig")
