"""Reads the rows that the flags choose. Imports no torch, so a wrong file or sheet is reported at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mc2_harness.cases.case import Case
from mc2_harness.cases.choosing import Spans
from mc2_harness.cases.names import operator_name
from mc2_harness.cases.unread import about_unread_files, unread_columns
from mc2_harness.cases.workbook import IsOperator, Sheet, find_workbooks, read_sheet
from mc2_harness.engine.config import RunConfig, Warn
from mc2_harness.errors import InputError


def read_books(
    paths: Sequence[Path], sheets: Sequence[str], spans: Spans, is_operator: IsOperator
) -> dict[Path, list[Sheet]]:
    """With no `sheets`, each workbook gives its first."""
    names: Sequence[str | None] = list(dict.fromkeys(sheets)) or [None]
    books = {
        path: [read_sheet(path, name, spans) for name in names]
        for path in dict.fromkeys(find_workbooks(paths, is_operator))
    }
    if not any(sheet.cases for book in books.values() for sheet in book):
        raise InputError(f"no cases in {', '.join(map(str, paths))}")
    return books


@dataclass(frozen=True)
class WorkbookSource:
    paths: tuple[Path, ...]
    sheets: tuple[str, ...] = ()
    spans: Spans = ()

    @property
    def words(self) -> tuple[str, ...]:
        return "--xlsx", *map(str, self.paths), "--sheet", *self.sheets, "--cases", *map(str, self.spans)

    @property
    def is_mixed(self) -> bool:
        return len(self.paths) > 1

    def cases(self, config: RunConfig, warn: Warn) -> list[Case]:
        books = read_books(self.paths, self.sheets, self.spans, lambda name: config.operators.may_have(name))
        operators = config.operators
        from mc2_harness.engine.planned import operator_of_workbook

        for path in books:
            if not operators.problem_of(operator_name(path)):
                operator_of_workbook(path, operators)
        warnings = about_unread_files(self.paths, operators, operators.may_have)
        sheets = [sheet for book in books.values() for sheet in book]
        for sheet in sheets:
            warnings += sheet.warnings
            if sheet.cases and sheet.cases[0].op in operators:
                warnings += unread_columns(sheet.cases, operators[sheet.cases[0].op])
        for warning in warnings:
            warn(warning)
        return [case for sheet in sheets for case in sheet.cases]
