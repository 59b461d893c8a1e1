"""An .xlsx file as plain values. All that depends on openpyxl's reader is here."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import openpyxl
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, INLINE_STRING, VALUE_TAG, WorkSheetParser
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import SHEET_MAIN_NS

from mc2_harness.cases.cells import plain_text
from mc2_harness.errors import InputError, did_you_mean

MAX_FILE_MB = 50
MAX_UNPACKED_MB = 250
MAX_ROWS = 100_000

# openpyxl leaves the format's escapes in place. Only these two are undone: m_x1024_k is a case's name.
_ESCAPES = re.compile("_x000D_|_x005F_")
_TEXT_TAG = f"{{{SHEET_MAIN_NS}}}t"
_ERROR_VALUES = {"#REF!", "#N/A", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}


@dataclass(frozen=True)
class Unreadable:
    """Stands for a cell whose value cannot be known."""

    reason: str
    is_date: bool = False


Stored = str | int | float | bool | Unreadable


@dataclass(frozen=True)
class Grid:
    """A sheet's cells that are not empty, by row and then by column, both counted from 1."""

    sheet: str
    rows: dict[int, dict[int, Stored]]
    merged: list[CellRange]


def sheet_names(path: Path) -> list[str]:
    with _opened(path) as book:
        return [sheet.title for sheet in book.worksheets]


def read_grid(path: Path, sheet: str | None) -> Grid:
    """Reads the named sheet, or the first."""
    with _opened(path) as book:
        names = [each.title for each in book.worksheets]
        if sheet is not None and sheet not in names:
            listed = ", ".join(names)
            raise InputError(
                f"{path} has no sheet {sheet!r}. Its sheets: {listed}.{did_you_mean(sheet, names)}"
            )
        return _grid(path, book, book[names[0] if sheet is None else sheet])


def read_grids(path: Path) -> list[Grid]:
    with _opened(path) as book:
        return [_grid(path, book, sheet) for sheet in book.worksheets]


def _grid(path: Path, book: Any, sheet: Any) -> Grid:
    with sheet._get_source() as source:
        parser = _Parser(source, sheet._shared_strings, data_only=True, date_formats=book._date_formats)
        rows = {}
        for number, cells in parser.parse():
            if values := {cell["column"]: cell["value"] for cell in cells if cell["value"] is not None}:
                rows[number] = values
                if number > MAX_ROWS:
                    raise InputError(f"{path}, {sheet.title}: row {number} is past the limit of {MAX_ROWS:,}")
    return Grid(sheet.title, rows, list(parser.merged_cells.mergeCell) if parser.merged_cells else [])


class _Parser(WorkSheetParser):
    """openpyxl's public readers need two slow passes to show values, formulas and merged cells."""

    def parse_cell(self, element: Element) -> dict[str, Any]:
        # Building openpyxl's rich text for a plain string would double the time to read a sheet.
        inline = element.find(INLINE_STRING)
        plain = None if inline is None else inline.findtext(_TEXT_TAG)
        if inline is not None and plain:
            element.remove(inline)
        cell: dict[str, Any] = super().parse_cell(element)
        value = plain or cell["value"]
        if value is None:
            saved_empty_text = element.get("t") == "str" and element.find(VALUE_TAG) is not None
            if element.find(FORMULA_TAG) is not None and not saved_empty_text:
                cell["value"] = Unreadable(
                    "found a formula with no saved value; open the workbook in a spreadsheet and save it"
                )
        elif isinstance(value, str):
            if cell["data_type"] == "e" or value in _ERROR_VALUES:
                cell["value"] = Unreadable(f"found the spreadsheet error {value}, expected a value")
            else:
                text = _ESCAPES.sub(lambda match: unescape(match[0]), value).strip()
                cell["value"] = text if plain_text(text) else None
        elif isinstance(value, float):
            cell["value"] = int(value) if value.is_integer() and abs(value) < 1e15 else value
        elif cell["data_type"] == "d":
            cell["value"] = Unreadable(
                f"found the date or time {value}; format the cell as text and retype it", is_date=True
            )
        return cell


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions, which hold no cases.
            if path.stat().st_size > MAX_FILE_MB << 20:
                raise InputError(f"{path} is larger than the limit of {MAX_FILE_MB} MB")
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED_MB << 20:
                raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_MB} MB")
            with closing(openpyxl.load_workbook(file, read_only=True, keep_links=False)) as book:
                yield book
    except InputError:
        raise
    except Exception as error:  # A damaged file raises nearly anything, from zip, zlib, XML or openpyxl.
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        raise InputError(
            f"cannot read {path}: it is damaged, encrypted or in another format, such as .xls or .csv. "
            "Save it as an Excel workbook (.xlsx) with no password."
        ) from error
