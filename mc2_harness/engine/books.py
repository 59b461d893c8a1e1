"""Reads the rows that the flags choose. Imports no torch, so a wrong file or sheet is reported at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mc2_harness.cases.case import Case
from mc2_harness.cases.columns import Columns
from mc2_harness.cases.names import operator_name
from mc2_harness.cases.unread import about_unread_files, unread_columns
from mc2_harness.cases.workbook import Sheet, find_workbooks, read_sheet
from mc2_harness.engine.config import RunConfig, Warn
from mc2_harness.errors import InputError


@dataclass(frozen=True)
class Books:
    paths: Sequence[Path] = ()
    """The files and folders that the user gave."""
    sheets: dict[Path, Sheet] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.sheets)

    def warnings(self, operators: Mapping[str, type[Columns]]) -> list[str]:
        """All that the user gave and that is not read. Raises `InputError` if a whole file of cases is."""
        warnings = about_unread_files(self.paths, operators)
        for sheet in self.sheets.values():
            warnings += sheet.warnings
            if sheet.cases and sheet.cases[0].op in operators:
                warnings += unread_columns(sheet.cases, operators[sheet.cases[0].op])
        return warnings


def read_books(paths: Sequence[Path], sheet: str | None, numbers: Sequence[int]) -> Books:
    """`numbers` holds no case number, one, or the first and the last."""
    bounds = [numbers[0], numbers[-1]] if numbers else []
    sheets = {path: read_sheet(path, sheet, *bounds) for path in dict.fromkeys(find_workbooks(paths))}
    if not any(each.cases for each in sheets.values()):
        raise InputError(f"no cases in {', '.join(map(str, paths))}")
    return Books(paths, sheets)


@dataclass(frozen=True)
class WorkbookSource:
    paths: tuple[Path, ...]
    sheet: str | None = None
    numbers: tuple[int, ...] = ()

    @property
    def words(self) -> tuple[str, ...]:
        chosen = ("--sheet", self.sheet or "", "--cases", *map(str, self.numbers))
        return "--xlsx", *map(str, self.paths), *chosen

    @property
    def is_mixed(self) -> bool:
        return len(self.paths) > 1

    def cases(self, config: RunConfig, warn: Warn) -> list[Case]:
        books = read_books(self.paths, self.sheet, self.numbers)
        operators = config.operators
        from mc2_harness.engine.planned import operator_of_workbook

        for path in books.sheets:
            if not operators.problem_of(operator_name(path)):
                operator_of_workbook(path, operators)
        for warning in books.warnings(operators):
            warn(warning)
        return [case for sheet in books.sheets.values() for case in sheet.cases]
