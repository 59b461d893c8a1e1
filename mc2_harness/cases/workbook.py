"""Finds the table of cases in a sheet and reads its rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from openpyxl.utils import get_column_letter

from mc2_harness.cases import csv_book, xlsx
from mc2_harness.cases.case import Case, Origin, name_of
from mc2_harness.cases.cells import Raw, excerpt
from mc2_harness.cases.choosing import Spans, numbered
from mc2_harness.cases.csv_book import is_csv
from mc2_harness.cases.headers import meant_column
from mc2_harness.cases.names import ILLEGAL_SHEET, OPTIONAL_SHEETS, column_name, operator_name
from mc2_harness.cases.xlsx import Grid, Stored, Unreadable
from mc2_harness.errors import InputError

__all__ = [
    "ILLEGAL_SHEET",
    "NoHeaderError",
    "Sheet",
    "find_workbooks",
    "operator_name",
    "read_rows",
    "read_sheet",
    "read_sheets",
    "sheet_names",
    "unread_files",
]

MAX_COLUMNS = 256

IsOperator = Callable[[str], bool]


class NoHeaderError(InputError):
    """The sheet holds no table of cases. It may be a page of notes."""


@dataclass(frozen=True)
class Sheet:
    cases: list[Case]
    warnings: list[str]
    """About what the file holds and the cases do not."""


def find_workbooks(paths: Iterable[Path], is_operator: IsOperator) -> list[Path]:
    """The paths, with each folder replaced by the workbooks directly in it."""
    found = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
            continue
        inside = [file for file in _listed(path) if _is_workbook(file, is_operator)]
        if not inside:
            raise InputError(
                f"the folder {path} holds no .xlsx workbook, and no .csv file with an operator's name"
            )
        found += inside
    return found


def unread_files(paths: Sequence[Path], is_operator: IsOperator) -> list[Path]:
    """What the folders among the paths hold, and `find_workbooks` leaves out."""
    inside = [file for path in dict.fromkeys(paths) if path.is_dir() for file in _listed(path)]
    return [file for file in inside if not _is_workbook(file, is_operator) and file not in paths]


def _listed(folder: Path) -> list[Path]:
    # Excel's lock files start with ~$, and macOS's side files with a dot.
    return sorted(folder.glob("[!~.]*"))


def _is_workbook(file: Path, is_operator: IsOperator) -> bool:
    """A folder may hold CSV files of other kinds, such as results."""
    return is_operator(operator_name(file)) if is_csv(file) else file.suffix.lower() in (".xlsx", ".xlsm")


def read_grids(path: Path) -> list[Grid]:
    return csv_book.read_grids(path) if is_csv(path) else xlsx.read_grids(path)


def sheet_names(path: Path) -> list[str]:
    return [grid.sheet for grid in read_grids(path)]


def read_rows(path: Path, sheet: str | None, first: int | None = None, last: int | None = None) -> list[Case]:
    return read_sheet(path, sheet, () if first is None or last is None else [(first, last)]).cases


def read_sheet(path: Path, sheet: str | None, spans: Spans = ()) -> Sheet:
    """The default is all the cases of the first visible sheet."""
    grid = csv_book.read_grid(path, sheet) if is_csv(path) else xlsx.read_grid(path, sheet)
    whole = _Table(path, grid).read()
    warnings = whole.warnings
    passed_over = [
        f"{name} (hidden)" if is_hidden else name
        for name, is_hidden in grid.others.items()
        if is_hidden or name.strip().casefold() not in OPTIONAL_SHEETS
    ]
    if sheet is None and passed_over:
        listed = ", ".join(passed_over)
        warnings.append(f"{path.name}: only {grid.sheet} is read, and not {listed}. --sheet chooses a sheet")
    return Sheet(numbered(whole.cases, spans, f"{path.name}, {grid.sheet}"), warnings)


def read_sheets(path: Path) -> dict[str, Sheet]:
    """Every sheet. One that has no header gives a warning and no cases."""
    sheets = {}
    for grid in read_grids(path):
        try:
            sheets[grid.sheet] = _Table(path, grid).read()
        except NoHeaderError:
            sheets[grid.sheet] = Sheet([], [f"{path.name}, {grid.sheet} is left out: {_no_header(grid)}"])
    return sheets


def _no_header(grid: Grid) -> str:
    for line, stored in islice(grid.rows.items(), 20):
        for index, value in stored.items():
            if isinstance(value, str) and meant_column(column_name(value), ["case_name"]):
                address = f"{get_column_letter(index)}{line}"
                return f"no cell reads case_name and nothing else ({address} reads {excerpt(value)})"
    return "no cell reads case_name"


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
        self.headers = headers = self._headers(top)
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

    def read(self) -> Sheet:
        where = f"{self.path.name}, {self.grid.sheet}"
        unnamed = self._unnamed_columns()
        cases = list(self._cases([index for index in unnamed if not self._is_aside(index, unnamed[index])]))
        warnings = []
        if self.grid.is_hidden:
            warnings.append(f"{where} is a hidden sheet")
        if not cases:
            warnings.append(f"{where} has no cases under its header")
        if unnamed:
            letters = ", ".join(map(get_column_letter, sorted(unnamed)[:MAX_COLUMNS]))
            warnings.append(f"{where}: these columns have no name, so their cells are not read: {letters}")
        return Sheet(cases, warnings)

    def _unnamed_columns(self) -> dict[int, list[Stored]]:
        """The cells of each column that has no header, or whose header is not text."""
        unnamed = defaultdict(list)
        for line, stored in self.grid.rows.items():
            if line > self.header_row:
                for index in stored.keys() - self.headers.keys():
                    unnamed[index].append(stored[index])
        return unnamed

    def _is_aside(self, index: int, cells: Sequence[Stored]) -> bool:
        """Whether a column with no name is clearly no setting: it is dated, or it counts the rows."""
        is_distinct = all(type(cell) is int for cell in cells) and len(set(cells)) == len(cells)
        # pandas writes its row numbers left of the table, under an empty header.
        is_dated = not isinstance(self.header_cells.get(index, ""), str)
        return is_dated or (is_distinct and (len(cells) > 2 or index < min(self.headers)))

    def _cases(self, unnamed: Sequence[int]) -> Iterator[Case]:
        upper_headers = {
            column: column_name(upper)
            for column, index in self.indexes.items()
            if isinstance(upper := self.grid.rows.get(self.header_row - 1, {}).get(index), str)
        }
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
                upper_headers=upper_headers,
            )
            stray = {
                get_column_letter(index): value
                for index in unnamed
                if (value := stored.get(index)) is not None and not isinstance(value, Unreadable)
            }
            yield Case(
                op=op,
                name=name,
                cells=cells,
                illegal=illegal,
                problems=problems,
                unnamed=stray,
                origin=origin,
            )

    def _find_case_name(self) -> tuple[int, int]:
        for line, stored in self.grid.rows.items():
            for index, value in stored.items():
                if isinstance(value, str) and column_name(value) == "case_name":
                    return line, index
        raise NoHeaderError(
            f"{self.path.name}, {self.grid.sheet} has no header row: {_no_header(self.grid)}. "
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
            if isinstance(header, str) and column_name(header):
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
