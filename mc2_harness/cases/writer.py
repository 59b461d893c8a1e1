"""Writes cases as a workbook that is pleasant to edit in Excel, or as a CSV file."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from openpyxl import Workbook, load_workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.comments import Comment
from openpyxl.styles import Font, PatternFill
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.datavalidation import DataValidation
from openpyxl.worksheet.worksheet import Worksheet

from mc2_harness.cases.case import Case
from mc2_harness.cases.cells import MAX_LENGTH, Raw, excerpt
from mc2_harness.cases.columns import ColumnInfo, Columns, list_columns
from mc2_harness.cases.csv_book import SHEET_COLUMN, csv_content, is_csv
from mc2_harness.cases.names import FIRST_SHEET
from mc2_harness.cases.xlsx import MAX_ROWS
from mc2_harness.errors import InputError

_WIDEST = 70
# Excel reads the _x1024_ of a name as the character U+1024, and LibreOffice does so even with _x3_.
_INSIDE_ESCAPE = re.compile(r"(?<=_)(?!x000D_|x005F_)(?=x[0-9A-Fa-f]{1,4}_)")
# Our own reader undoes these two after it has joined the runs.
_READ_AS_ESCAPE = re.compile("_(?=x000D_|x005F_)")


Sheets = Mapping[str, Sequence[Mapping[str, object]]]


def write_workbook(path: Path, sheets: Sheets, columns: type[Columns]) -> None:
    """Each sheet gets the operator's own columns, and any other that one of its cases uses."""
    content = io.BytesIO()
    if is_csv(path):
        content.write(_csv(sheets, columns))
    else:
        _book(sheets, columns).save(content)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.getvalue())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def holds(path: Path, sheets: Sheets, columns: type[Columns]) -> bool:
    """Whether the file has the cells, notes and drop-downs that `write_workbook` would give it."""
    try:
        if is_csv(path):
            return path.read_bytes() == _csv(sheets, columns)
        found = load_workbook(path)
    except Exception:  # A missing or damaged file raises nearly anything.
        return False
    return _content(found) == _content(_book(sheets, columns))


def _content(book: Workbook) -> list[object]:
    return [
        (
            sheet.title,
            [
                [(_plain(cell.value), cell.comment and cell.comment.text) for cell in line]
                for line in sheet.rows
            ],
            [(str(each.sqref), each.formula1) for each in sheet.data_validations.dataValidation],
        )
        for sheet in book.worksheets
    ]


def _plain(value: object) -> object:
    return str(value) if isinstance(value, CellRichText) else value


def _book(sheets: Sheets, columns: type[Columns]) -> Workbook:
    book = Workbook()
    book.remove(book.worksheets[0])
    for title, cases in sheets.items():
        if len(cases) >= MAX_ROWS:
            raise InputError(f"{len(cases):,} cases and a header are past the limit of {MAX_ROWS:,} rows")
        _fill(book.create_sheet(title), [Case.of(case).cells for case in cases], columns)
    return book


def _csv(sheets: Sheets, columns: type[Columns]) -> bytes:
    has_sheets = any(cases for title, cases in sheets.items() if title != FIRST_SHEET)
    rows = [
        Case.of({**case, SHEET_COLUMN: title if has_sheets else None}).cells
        for title, cases in sheets.items()
        for case in cases
    ]
    headers = _headers(rows, columns)
    return csv_content([headers, *([row.get(name) for name in headers] for row in rows)])


def _headers(cases: Sequence[Mapping[str, Raw]], columns: type[Columns]) -> list[str]:
    known = {column.name: column for column in list_columns(columns)}
    used = dict.fromkeys(name for case in cases for name, value in case.items() if value is not None)
    left_out = Columns.model_fields.keys() - {"case_name", "world_size", "seed"} - used.keys()
    return [name for name in {**known, **used} if name not in left_out or known[name].required]


def _fill(sheet: Worksheet, cases: Sequence[Mapping[str, Raw]], columns: type[Columns]) -> None:
    known = {column.name: column for column in list_columns(columns)}
    for index, name in enumerate(_headers(cases, columns), 1):
        values = [name, *(case.get(name) for case in cases)]
        for line, value in enumerate(values, 1):
            _put(sheet, line, index, value)
        letter = get_column_letter(index)
        longest = max(len(str(value)) for value in values)
        sheet.column_dimensions[letter].width = min(longest + 3, _WIDEST)
        header = sheet.cell(1, index)
        header.font = Font(name="Calibri", size=11, bold=True)
        header.fill = PatternFill("solid", start_color="DDE6F3")
        if name in known:
            header.comment = Comment(_note(known[name]), "mc2-test", height=140, width=360)
            if known[name].choices:
                sheet.add_data_validation(_drop_down(known[name].choices, letter))
    sheet.freeze_panes = "B2"


def _put(sheet: Worksheet, line: int, index: int, value: Raw) -> None:
    if isinstance(value, str):
        if len(value) > MAX_LENGTH or ILLEGAL_CHARACTERS_RE.search(value):
            raise InputError(f"{excerpt(value)} is too long for a cell or holds a control character")
        text = _READ_AS_ESCAPE.sub("_x005F_", value)
        # Text in several runs is the same text to every reader, and no escape reaches across two runs.
        runs = [TextBlock(InlineFont(), run) for run in _INSIDE_ESCAPE.split(text)]
        cell = sheet.cell(line, index)
        cell.value = CellRichText(runs) if len(runs) > 1 else text
        if cell.data_type != "s" or value[0] in "+-@":
            cell.data_type = "s"
            cell.quotePrefix = True  # Still text after someone edits it.
    elif value is not None:
        sheet.cell(line, index, value)


def _note(column: ColumnInfo) -> str:
    default = f"Default: {column.default_text}" if column.default_text else "Optional."
    return f"{column.description}\n{'Required.' if column.required else default}".strip()


def _drop_down(choices: Sequence[str], letter: str) -> DataValidation:
    """It only offers: other spellings are legal, and illegal cases are wanted too."""
    return DataValidation(
        type="list",
        formula1=f'"{",".join(choices)}"',
        allow_blank=True,
        sqref=f"{letter}2:{letter}{MAX_ROWS}",
    )
