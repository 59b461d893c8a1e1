"""An .xlsx file as plain values."""

import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import openpyxl
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange

from mc2_harness.cases.cells import plain_text
from mc2_harness.cases.xlsx_markup import read_markup
from mc2_harness.errors import InputError, did_you_mean

MAX_FILE_MB = 50
MAX_UNPACKED_MB = 250
MAX_ROWS = 100_000

# openpyxl leaves the format's escapes in place. Only these two are undone: m_x1024_k is a case's name.
_ESCAPES = re.compile("_x000D_|_x005F_")
_ERROR_VALUES = {"#REF!", "#N/A", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}


@dataclass(frozen=True)
class Unreadable:
    """Stands for a cell whose value cannot be known."""

    reason: str
    is_date: bool = False


Stored = str | int | float | bool | Unreadable

_UNCALCULATED = Unreadable(
    "found a formula that was never calculated; type its value, or recalculate the workbook in a "
    "spreadsheet (Ctrl+Shift+F9 in LibreOffice) and save it"
)


@dataclass(frozen=True)
class Grid:
    """A sheet's cells that are not empty, by row and then by column, both counted from 1."""

    sheet: str
    rows: dict[int, dict[int, Stored]]
    merged: list[CellRange]
    is_hidden: bool
    others: dict[str, bool]
    """The workbook's other sheets that hold anything, and whether each is hidden."""


def no_such_sheet(path: Path, sheet: str, names: list[str]) -> InputError:
    listed = ", ".join(names)
    return InputError(f"{path} has no sheet {sheet!r}. Its sheets: {listed}.{did_you_mean(sheet, names)}")


def read_grid(path: Path, sheet: str | None) -> Grid:
    """Reads the named sheet, or the first that is not hidden."""
    with _opened(path) as (book, archive):
        names = [each.title for each in book.worksheets]
        if sheet is not None and sheet not in names:
            raise no_such_sheet(path, sheet, names)
        chosen = min(book.worksheets, key=_is_hidden) if sheet is None else book[sheet]
        others = {
            each.title: _is_hidden(each) for each in book.worksheets if each is not chosen and _is_used(each)
        }
        return _grid(path, archive, chosen, others)


def read_grids(path: Path) -> list[Grid]:
    with _opened(path) as (book, archive):
        return [_grid(path, archive, sheet, {}) for sheet in book.worksheets]


def _is_hidden(sheet: Any) -> bool:
    return bool(sheet.sheet_state != "visible")


def _is_used(sheet: Any) -> bool:
    sheet.reset_dimensions()
    return any(any(line) for line in sheet.iter_rows(max_row=MAX_ROWS, values_only=True))


def _grid(path: Path, archive: ZipFile, sheet: Any, others: dict[str, bool]) -> Grid:
    markup = read_markup(archive, sheet.title)
    sheet.reset_dimensions()  # Some programs declare a wrong size.
    rows = {}
    for line, cells in enumerate(sheet.iter_rows(), 1):
        values: dict[int, Stored] = {}
        for column, cell in enumerate(cells, 1):
            if (line, column) in markup.uncalculated:
                values[column] = _UNCALCULATED
            elif cell.value is not None and (value := stored_value(cell.value, cell.data_type)) is not None:
                values[column] = value
        if values:
            rows[line] = values
            if line > MAX_ROWS:
                raise InputError(f"{path}, {sheet.title}: row {line} is past the limit of {MAX_ROWS:,}")
    return Grid(sheet.title, rows, markup.merged, _is_hidden(sheet), others)


def stored_value(value: object, data_type: str) -> Stored | None:
    if isinstance(value, str):
        if data_type == "e" or value in _ERROR_VALUES:
            return Unreadable(f"found the spreadsheet error {value}, expected a value")
        text = _ESCAPES.sub(lambda match: unescape(match[0]), value).strip()
        return text if plain_text(text) else None
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 1e15 else value
    if isinstance(value, int):
        return value
    return Unreadable(f"found the date or time {value}; format the cell as text and retype it", is_date=True)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, ZipFile]]:
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions, which hold no cases.
            if path.stat().st_size > MAX_FILE_MB << 20:
                raise InputError(f"{path} is larger than the limit of {MAX_FILE_MB} MB")
            archive = ZipFile(file)
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_MB << 20:
                raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_MB} MB")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                yield book, archive
    except InputError:
        raise
    except Exception as error:  # A damaged file raises nearly anything, from zip, zlib, XML or openpyxl.
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        if traceback.extract_tb(error.__traceback__)[-1].filename == __file__:
            raise  # The file is not at fault: this module calls something that openpyxl does not have.
        raise InputError(
            f"cannot read {path}: it is damaged, encrypted or in another format, such as .xls. "
            "Save it as an Excel workbook (.xlsx) with no password, or as .csv."
        ) from error
