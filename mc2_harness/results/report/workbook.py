"""Copies of the workbooks with each case's result beside its row."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from openpyxl import Workbook, load_workbook
from openpyxl.cell import Cell
from openpyxl.styles import Font, PatternFill
from openpyxl.worksheet.worksheet import Worksheet

from mc2_harness.cases.case import Case
from mc2_harness.cases.csv_book import is_csv
from mc2_harness.cases.workbook import read_grids, read_rows
from mc2_harness.cases.xlsx import Grid, Unreadable
from mc2_harness.errors import InputError
from mc2_harness.results.files import printable, replace_file
from mc2_harness.results.record import Status
from mc2_harness.results.report.merge import Entry, grouped
from mc2_harness.results.wording import describe_flake

COLUMNS = (
    *("status", "fault", "message", "seconds"),
    *("fused_us", "cascade_us", "speed_up", "limit_us", "limit_share", "bound_by"),
)
COLOURS: dict[object, str] = {Status.PASS: "C6EFCE", Status.SKIP: "E7E6E6", "EDITED": "FFEB9C"}
FAILED_COLOUR = "FFC7CE"


def write_annotated_workbook(entries: Sequence[Entry], path: Path) -> list[Path]:
    """`path` is a workbook's name, or a folder for one copy of each. Returns the copies."""
    if not (entries := [entry for entry in entries if entry.record.workbook]):
        raise InputError("--xlsx-out needs results of cases from a workbook, and these runs have none")
    by_source = grouped(entries, lambda entry: Path(entry.record.workbook).resolve())
    copies = _destinations(list(by_source), path)
    for (source, results), copy in zip(by_source.items(), copies, strict=True):
        replace_file(copy, _annotated(source, results))
    return copies


def _destinations(sources: Sequence[Path], path: Path) -> list[Path]:
    for source in sources:
        if not source.is_file():
            raise InputError(f"cannot find {source}: make the report in the folder where the run started")
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        if len(sources) > 1:
            raise InputError(f"the cases come from {len(sources)} workbooks, so --xlsx-out must be a folder")
        copies = [path] * len(sources)
    else:
        copies = []
        for source in sources:
            suffix = ".xlsx" if is_csv(source) else source.suffix
            copy, namesakes = path / f"{source.stem}{suffix}", 1
            while copy in copies:
                namesakes += 1
                copy = path / f"{source.stem} ({namesakes}){suffix}"
            copies.append(copy)
    for copy in copies:
        if copy.exists() and any(copy.samefile(source) for source in sources):
            raise InputError(f"--xlsx-out would overwrite {copy}, which the cases came from")
    return copies


def _annotated(source: Path, entries: Sequence[Entry]) -> bytes:
    by_sheet = grouped(entries, lambda entry: entry.record.sheet)
    # Reading the rows comes first: it is what refuses a damaged workbook with a clear message.
    rows = {sheet: read_rows(source, sheet) for sheet in by_sheet}
    grids = {grid.sheet: grid for grid in read_grids(source)}
    if is_csv(source):
        sheets = _new_sheets(book := Workbook(), grids)
    else:
        book = load_workbook(source, keep_vba=source.suffix.lower() == ".xlsm", rich_text=True)
        sheets = {name: book[name] for name in by_sheet}
    for sheet, on_sheet in by_sheet.items():
        column = _last_column(grids[sheet]) + 1
        # Each device and scene gets columns of its own.
        blocks = grouped(on_sheet, lambda entry: f"{entry.record.scene} on {entry.target}")
        for label, results in blocks.items():
            _add_block(sheets[sheet], rows[sheet], column, label, results)
            column += len(COLUMNS)
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _new_sheets(book: Workbook, grids: dict[str, Grid]) -> dict[str, Worksheet]:
    book.remove(book.worksheets[0])
    sheets = {name: book.create_sheet(re.sub(r"[][\\*?:/]", "_", printable(name))[:31]) for name in grids}
    for name, grid in grids.items():
        for line, row in grid.rows.items():
            for column, value in row.items():
                _put(sheets[name], line, column, None if isinstance(value, Unreadable) else value)
    return sheets


def _last_column(grid: Grid) -> int:
    """The last that holds something. A sheet's own count includes columns that are merely formatted."""
    return max(
        [max(cells, default=0) for cells in grid.rows.values()] + [area.max_col for area in grid.merged]
    )


def _add_block(
    sheet: Worksheet, rows: Sequence[Case], first: int, label: str, entries: Sequence[Entry]
) -> None:
    for row in rows[:1]:
        for column, name in enumerate(COLUMNS, first):
            cell = _put(sheet, row.origin.header_row, column, f"{name} ({label})")
            cell.font = Font(bold=True)
            sheet.column_dimensions[cell.column_letter].width = len(f"{name} ({label})") + 2
    for row, values in _results(rows, entries):
        line = row.origin.header_row + row.origin.number
        cells = [_put(sheet, line, column, value) for column, value in enumerate(values, first)]
        cells[0].fill = PatternFill("solid", fgColor=COLOURS.get(values[0], FAILED_COLOUR))


def _results(
    rows: Sequence[Case], entries: Sequence[Entry]
) -> Iterator[tuple[Case, list[str | float | None]]]:
    """Goes by content, not by number, because rows may have moved or changed since the run."""
    # Of several results for one row, as at several world sizes, a failure is the one to show.
    ordered = sorted(
        entries,
        key=lambda entry: (
            entry.is_red,
            entry.failed,
            entry.regressed,
            entry.record.is_flaky,
            entry.record.status is Status.PASS,
        ),
    )
    shown = {(entry.record.case_name, entry.record.fingerprint): entry for entry in ordered}
    names = {name for name, _ in shown}
    for row in rows:
        if entry := shown.get((row.name, row.fingerprint)):
            record = entry.record
            status, message = (
                ("SLOWER", str(entry.change)) if entry.regressed else (record.status.value, record.message)
            )
            if record.is_flaky:
                status, message = "FLAKY", describe_flake(record.earlier_failures)
            if record.waiver:
                message = f"waived ({record.waiver}): {message}"
            values: list[str | float | None] = [status, record.fault, message or None]
            values.append(round(record.seconds.total, 3))
            if timing := record.valid_timing:
                figures = [timing.fused.median_us, timing.cascade.median_us, timing.speed_up]
                values += [x and round(x, 3) for x in (*figures, timing.limit_us, timing.limit_share)]
                values.append(timing.bound_by)
            yield row, values
        elif row.name in names:
            yield row, ["EDITED", None, "this row has changed since the run"]


def _put(sheet: Worksheet, line: int, column: int, value: str | float | None) -> Cell:
    cell = cast(Cell, sheet.cell(line, column))
    if isinstance(value, str):
        cell.value = printable(value)
        # Otherwise text that starts with "=" is saved as a formula.
        cell.data_type = "s"
    else:
        cell.value = value
    return cell
