"""What the user gave and the tool does not read: an error where a case could change, else a warning."""

from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from pathlib import Path

from pydantic import TypeAdapter

from mc2_harness.cases.case import Case
from mc2_harness.cases.cells import Raw, excerpt, parse_cell
from mc2_harness.cases.columns import ColumnError, Columns, RowError, list_columns
from mc2_harness.cases.headers import Meant, meant_column
from mc2_harness.cases.names import IMPORT_NOTES, PRODUCTION_CALLS, PRODUCTION_US, operator_name
from mc2_harness.cases.workbook import IsOperator, find_workbooks, unread_files
from mc2_harness.errors import InputError

# Established workbooks hold these, and they have no effect in the established tool either.
_IDLE_COLUMNS = {"golden_type", "save_rank", "op_name", "sheet_name", "bin_name", "is_dequant_scale"}
_IDLE_COLUMNS |= {PRODUCTION_CALLS, PRODUCTION_US, IMPORT_NOTES}
_OTHER_SPREADSHEETS = {".xls", ".xlsb", ".xltx", ".csv", ".tsv", ".ods", ".et"}


def about_unread_files(
    paths: Sequence[Path], operators: Collection[str], is_operator: IsOperator
) -> list[str]:
    """Warnings about the folders among the paths. Raises `InputError` if cases would be lost."""
    unread = unread_files(paths, is_operator)
    read = {operator_name(path).casefold() for path in find_workbooks(paths, is_operator)}
    not_read = {name.casefold() for name in operators} - read
    lost = [
        str(file)
        for file in unread
        if file.suffix.lower() in _OTHER_SPREADSHEETS and operator_name(file).casefold() in not_read
    ]
    if lost:
        raise InputError(
            f"cannot read {', '.join(lost)}: save each as .xlsx or .csv "
            "under its operator's exact name, or move it out of the folder"
        )
    kinds = ".xlsx and .xlsm files, and .csv files with an operator's name,"
    return [f"only {kinds} are read, and not {', '.join(map(str, unread))}"] if unread else []


def refuse_misplaced_cells(case: Case, columns: type[Columns]) -> None:
    """Raises `RowError` for a cell that the case would lose because its header is wrong or missing."""
    for header, raw in case.cells.items():
        unreadable = raw is None and header in case.problems
        if (raw is None and not unreadable) or not (meant := _meant(case, header, columns)):
            continue
        column = meant.column
        if case.cells.get(column) is not None or (column in case.cells and not meant.is_certain):
            continue
        changes = None if unreadable else _changes(raw, column, columns)
        if changes or (changes is None and (meant.is_certain or unreadable)):
            message = (
                f"this header is not a column's name, so the cell would be lost. Rename it to {column}, "
                "or to a very different name if the column holds notes"
            )
            raise RowError.at(case, ColumnError(header, message))
    for letter, raw in case.unnamed.items():
        # Nearly any note is a valid number or text, so only choices and lists count.
        fitting = [
            column.name
            for column in list_columns(columns)
            if column.name not in case.cells
            and column.name not in Columns.model_fields
            and (column.choices or (str(raw).startswith(("[", "(")) and not column.free_text))
            and _changes(raw, column.name, columns)
        ]
        if fitting:
            message = (
                f"found {excerpt(raw)} in column {letter}, which has no header. "
                f"Give it one: {' or '.join(fitting[:4])}, or another word if it holds notes"
            )
            raise RowError.at(case, ColumnError(None, message))


def unread_columns(cases: Sequence[Case], columns: type[Columns]) -> list[str]:
    """Warnings about the named columns of one sheet that hold something and are not read."""
    if not cases:
        return []
    first, warnings, others = cases[0], [], []
    header_row = first.origin.model_copy(update={"number": 0})
    for header in first.cells:
        if header in columns.model_fields or header in _IDLE_COLUMNS:
            continue
        meant = _meant(first, header, columns)
        if meant and meant.column not in first.cells:
            warnings.append(
                f"{header_row.locate(header)}: this column is ignored. Is it meant to be {meant.column}?"
            )
        elif any(case.cells.get(header) is not None or header in case.problems for case in cases):
            others.append(header)
    if others:
        warnings.append(f"{header_row.locate()}: {first.op} does not read these columns: {', '.join(others)}")
    return warnings


def _meant(case: Case, header: str, columns: type[Columns]) -> Meant | None:
    return _meant_by_headers(header, case.origin.upper_headers.get(header, ""), columns)


@lru_cache(maxsize=4096)
def _meant_by_headers(header: str, upper: str, columns: type[Columns]) -> Meant | None:
    names = columns.model_fields
    if header in names or header in _IDLE_COLUMNS:
        return None
    return meant_column(header, names) or meant_column(upper, names)


def _changes(raw: Raw, column: str, columns: type[Columns]) -> bool | None:
    """Whether the cell differs from the column's default. None if the column could not hold it."""
    try:
        cell = parse_cell(raw) if isinstance(raw, str) else raw
        if cell is None or cell in ([], ""):
            return False
        return bool(_adapter(column, columns).validate_python(cell) != columns.model_fields[column].default)
    except ValueError:
        return None


@cache
def _adapter(column: str, columns: type[Columns]) -> TypeAdapter[object]:
    return TypeAdapter(columns.model_fields[column].rebuild_annotation())
