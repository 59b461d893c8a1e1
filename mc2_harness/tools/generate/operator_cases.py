"""An operator's cases without a workbook: those that --set describes, or those of a shipped sheet."""

import re
from collections.abc import Mapping, Sequence

from mc2_harness.cases.case import Case, Origin
from mc2_harness.cases.cells import CellError, format_cell, parse_cell
from mc2_harness.cases.columns import RowError
from mc2_harness.cases.workbook import ILLEGAL_SHEET
from mc2_harness.engine.config import Warn
from mc2_harness.engine.planned import DEFAULT_WORLD_SIZE
from mc2_harness.errors import InputError, did_you_mean
from mc2_harness.launch.topology import MOST_RANKS
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import placed
from mc2_harness.op_interface.points import Cells, case_name, cells_of, label_of, legal, modest_point
from mc2_harness.op_interface.space import Point
from mc2_harness.tools.generate.draws import named_apart
from mc2_harness.tools.generate.shipped import FOLDERS, sheets_of

SET_SHEET = "set"


def sheet_cases(op: type[Operator], sheet: str | None, chip: str | None) -> list[Case]:
    """Those of the chip's shipped workbook, or else of the first one that the operator has."""
    folders = [chips for chips in FOLDERS.values() if op.chips.keys() & chips]
    sheets = sheets_of(op, max(folders, key=lambda chips: chip in chips, default=()))
    name = sheet or "Sheet1"
    if not sheets.get(name):
        filled = ", ".join(each for each in sheets if sheets[each])
        raise InputError(f"{op.name} has no cases in a sheet {name!r}, only in {filled}")
    flags = ("--op", op.name, *(("--sheet", sheet) if sheet else ()), "--cases")
    return [
        Case.of(
            cells,
            op=op.name,
            illegal=name == ILLEGAL_SHEET,
            origin=Origin(sheet=name, number=number, flags=(*flags, str(number))),
        )
        for number, cells in enumerate(sheets[name], 1)
    ]


def assigned_cases(
    op: type[Operator], assignments: Sequence[Mapping[str, str]], ranks: int, warn: Warn
) -> list[Case]:
    """`ranks` is for the cases that do not give theirs. 0 means the default."""
    warnings: dict[str, None] = {}
    rows = named_apart(_cells(op, each, ranks or DEFAULT_WORLD_SIZE, warnings) for each in assignments)
    cases = []
    for number, (given, cells) in enumerate(zip(assignments, rows, strict=True), 1):
        flags = ("--op", op.name, "--set", *(f"{key}={text}" for key, text in given.items()))
        cases.append(Case.of(cells, op=op.name, origin=Origin(sheet=SET_SHEET, number=number, flags=flags)))
        _refuse_bad_cells(op, cases[-1], given)
    for warning in warnings:
        warn(warning)
    return cases


def _cells(op: type[Operator], given: Mapping[str, str], ranks: int, warnings: dict[str, None]) -> Cells:
    keys = dict.fromkeys([*op.sizes, *op.options, *op.model_fields])
    for key in given:
        if key not in keys:
            hint = did_you_mean(key, keys) or f" It has {', '.join(keys)}."
            raise InputError(f"--set {key}: {op.name} has no such parameter or column.{hint}")
    values = {key: _parsed(key, text) for key, text in given.items()}
    start = modest_point(op, _ranks(values) or ranks)
    chosen = {
        key: _parameter(op, start, key, values[key]) for key in given if key in op.sizes or key in op.options
    }
    point = {**start, **chosen}
    cells = cells_of(op, point)
    if operator := legal(op, cells, point["ranks"]):
        for key, value in operator.point().items():
            if chosen.get(key, value) != value:
                warnings[f"--set {key}={given[key]} does not fit the other values, which give {value}"] = None
            if key in op.sizes and key in op.model_fields:  # the name tells the size that runs
                point[key] = value
    columns = {key: text for key, text in given.items() if key not in chosen}
    label = "_".join([label_of(op, point), *(f"{key}_{text}" for key, text in columns.items())])
    return {"case_name": case_name(op, re.sub(r"\W+", "_", label).strip("_")), **cells, **columns}


def _parsed(key: str, text: str) -> object:
    try:
        return parse_cell(text)
    except CellError as error:
        raise InputError(f"--set {key}: {error}") from None


def _ranks(values: Mapping[str, object]) -> int | None:
    """A value that is no number of ranks is reported later, as a bad cell."""
    match values:
        case {"world_size": int(ranks)} if 0 < ranks <= MOST_RANKS:
            return ranks
        case {"ep_size": int(ep), "tp_size": int(tp)} if 0 < ep * tp <= MOST_RANKS:
            return ep * tp
    return None


def _parameter(op: type[Operator], start: Point, key: str, value: object) -> object:
    if key in op.sizes:
        if type(value) is not int or value < 0:
            raise InputError(f"--set {key}={format_cell(value)}: expected a whole number")
        return value
    value = tuple(value) if isinstance(value, list) else value
    declared = op.options[key]
    for each in declared:
        if each == value or (isinstance(each, bool) and str(each).lower() == str(value).lower()):
            return each
    if _can_hold(op, start, key, value):
        return value
    spelled = [format_cell(each) for each in declared]
    hint = did_you_mean(format_cell(value), spelled)
    raise InputError(f"--set {key}={format_cell(value)}: {op.name} takes {', '.join(spelled)}.{hint}")


def _can_hold(op: type[Operator], start: Point, key: str, value: object) -> bool:
    """Whether a value that is not declared comes back unchanged from the operator's cells."""
    try:
        case = Case.of(cells_of(op, {**start, key: value}))
        return bool(placed(op.from_row(case), start["ranks"]).point()[key] == value)
    except (InputError, LookupError, ValueError, TypeError, ArithmeticError):
        return False


def _refuse_bad_cells(op: type[Operator], case: Case, given: Mapping[str, str]) -> None:
    """Only those that --set wrote. Values that contradict each other cost only their own case."""
    try:
        op.from_row(case)
    except RowError as error:
        for key in given.keys() - op.sizes.keys() - op.options.keys():
            if str(error).startswith(place := case.origin.locate(key)):
                raise InputError(f"--set {key}{str(error).removeprefix(place)}") from None
