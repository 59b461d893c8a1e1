"""Finds the table of cases in a sheet and reads its rows."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from openpyxl.utils import get_column_letter

from mc2_harness.cases.case import Case, Origin, name_of
from mc2_harness.cases.cells import Raw, excerpt
from mc2_harness.cases.names import column_name, operator_name
from mc2_harness.cases.xlsx import Grid, Stored, Unreadable, read_grid, read_grids, sheet_names
from mc2_harness.errors import InputError

__all__ = [
    "NoHeaderError",
    "find_workbooks",
    "operator_name",
    "read_rows",
    "read_sheets",
    "sheet_names",
]

MAX_COLUMNS = 256
ILLEGAL_SHEET = "exception"


class NoHeaderError(InputError):
    """The sheet holds no table of cases. It may be a page of notes."""


def find_workbooks(paths: Iterable[Path]) -> list[Path]:
    """The paths, with each folder replaced by the workbooks directly in it."""
    found = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
            continue
        # Excel's lock files start with ~$, and macOS's side files with a dot.
        inside = sorted(path.glob("[!~.]*.[xX][lL][sS][xXmM]"))
        if not inside:
            raise InputError(f"the folder {path} holds no .xlsx workbook")
        found += inside
    return found


def read_rows(path: Path, sheet: str | None, first: int | None = None, last: int | None = None) -> list[Case]:
    """Cases `first` to `last` of a sheet, by default all of the first sheet's."""
    grid = read_grid(path, sheet)
    rows = list(_Table(path, grid).rows())
    if first is None and last is None:
        return rows
    where = f"{path.name}, {grid.sheet}"
    if not rows:
        raise InputError(f"{where} has no cases under its header")
    first = 1 if first is None else first
    if not 1 <= first <= rows[-1].origin.number:
        raise InputError(f"{where} has no case {first}: its cases are 1 to {rows[-1].origin.number}")
    if last is not None and last < first:
        raise InputError(f"cases {first} to {last} run backwards: give the smaller number first")
    chosen = [row for row in rows if first <= row.origin.number <= (last or row.origin.number)]
    if not chosen:
        blank = f"case {first} is a blank row" if first == last else f"cases {first} to {last} are blank rows"
        raise InputError(f"{where}: {blank}")
    return chosen


def read_sheets(path: Path) -> dict[str, list[Case] | None]:
    """Each sheet's cases; None for a sheet that has no header."""
    sheets: dict[str, list[Case] | None] = {}
    for grid in read_grids(path):
        try:
            sheets[grid.sheet] = list(_Table(path, grid).rows())
        except NoHeaderError:
            sheets[grid.sheet] = None
    return sheets


class _Table:
    """The header of a sheet, and the rows under it."""

    def __init__(self, path: Path, grid: Grid) -> None:
        self.path, self.grid = path, grid
        top, self.name_index = self._find_case_name()
        # A header may be merged down over several rows.
        self.header_row = max(
            (area.max_row for area in grid.merged if (area.min_row, area.min_col) == (top, self.name_index)),
            default=top,
        )
        headers = self._headers(top)
        if len(headers) > MAX_COLUMNS:
            raise InputError(
                f"{path}, {grid.sheet}: {len(headers)} columns are past the limit of {MAX_COLUMNS}"
            )
        self.header_cells = grid.rows[top]
        self.indexes: dict[str, int] = {}
        self.problems: dict[str, str] = {}
        for index, column in sorted(headers.items()):
            earlier = self.indexes.setdefault(column, index)
            if earlier != index:
                both = " and ".join(f"{get_column_letter(each)}{top}" for each in (earlier, index))
                self.problems[column] = f"found this header in both {both}; remove or rename one"

    def rows(self) -> Iterator[Case]:
        letters = {column: get_column_letter(index) for column, index in self.indexes.items()}
        workbook, sheet = str(self.path), self.grid.sheet
        op, illegal = operator_name(self.path), sheet.strip().casefold() == ILLEGAL_SHEET
        first_use: dict[str, int] = {}
        for line, stored in self._case_lines().items():
            if self.header_cells[self.name_index] in stored.values():
                # The rows below would be read under the wrong columns.
                self.problems["case_name"] = (
                    f"row {line} starts a table with another header; move it to a sheet of its own"
                )
            cells: dict[str, Raw] = {}
            problems = dict(self.problems)
            for column, index in self.indexes.items():
                value = stored.get(index)
                if isinstance(value, Unreadable):
                    problems[column], value = value.reason, None
                cells[column] = value
            number = line - self.header_row
            name = name_of(cells, sheet, number)
            if first_use.setdefault(name, line) != line:
                other = f"{letters['case_name']}{first_use[name]}"
                problems["case_name"] = (
                    f"found {excerpt(name)}, which {other} has too; give each case its own name"
                )
            origin = Origin(
                workbook=workbook,
                sheet=sheet,
                number=number,
                flags=("--xlsx", workbook, "--sheet", sheet, "--cases", str(number)),
                header_row=self.header_row,
                letters=letters,
            )
            yield Case(op=op, name=name, cells=cells, illegal=illegal, problems=problems, origin=origin)

    def _find_case_name(self) -> tuple[int, int]:
        for line, stored in self.grid.rows.items():
            for index, value in stored.items():
                if isinstance(value, str) and column_name(value) == "case_name":
                    return line, index
        raise NoHeaderError(
            f"{self.path.name}, {self.grid.sheet} has no header row: no cell reads case_name. "
            f"The workbook's sheets: {', '.join(sheet_names(self.path))}"
        )

    def _headers(self, top: int) -> dict[int, str]:
        """Where a column has several, the lowest counts: those above it name groups of columns."""
        rows = self.grid.rows
        places = [
            (area.min_row, area.min_col) for area in self.grid.merged if area.min_row < top <= area.max_row
        ]
        places += [(line, index) for line in rows if top <= line <= self.header_row for index in rows[line]]
        headers = {}
        for line, index in sorted(places):
            header = rows.get(line, {}).get(index)
            if isinstance(header, str):
                headers[index] = column_name(header)
            elif isinstance(header, Unreadable) and not header.is_date:
                address = f"{self.grid.sheet}!{get_column_letter(index)}{line}"
                raise InputError(f"{self.path.name}, {address} (a header): {header.reason}")
        return headers

    def _case_lines(self) -> dict[int, dict[int, Stored]]:
        """The rows that hold a case, with each merged cell's value in all the cells that it covers."""
        indexes = set(self.indexes.values())
        lines = {
            line: dict(stored)
            for line, stored in sorted(self.grid.rows.items())
            if line > self.header_row and not indexes.isdisjoint(stored) and stored != self.header_cells
        }
        end = max(lines, default=0)
        for area in self.grid.merged:
            corner = self.grid.rows.get(area.min_row, {})
            if area.min_row <= self.header_row or area.min_col not in corner:
                continue
            covered = {
                index: corner[area.min_col] for index in indexes if area.min_col <= index <= area.max_col
            }
            if len(corner) == 1 and len(covered) > 1:
                lines.pop(area.min_row, None)  # A caption across the table.
                continue
            for line in range(area.min_row, min(area.max_row, end) + 1):
                if line in lines:
                    lines[line].update(covered)
        return lines
