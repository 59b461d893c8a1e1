"""Checks what an operator declares, without starting a rank. Each check yields one line for each problem."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mc2_harness.cases.case import Case
from mc2_harness.cases.workbook import read_rows
from mc2_harness.cases.writer import write_workbook
from mc2_harness.errors import InputError
from mc2_harness.op_interface.mistakes import blaming
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import layout_of, placed, specs_of, validate
from mc2_harness.op_interface.points import WORLD_SIZES, Cells, example_cells
from mc2_harness.tools.generate.draws import Draws, generate
from mc2_harness.tools.generate.scope import Scope

GENERATED_CASES = 20
_SCOPE = Scope(budget_mb=2)


def declaration_problems(op: type[Operator]) -> Iterator[str]:
    try:
        with blaming(op, "cells"):
            yield from _examples_are_legal(op)
            yield from _illegal_examples_parse(op)
            cases = generate(op, GENERATED_CASES, _SCOPE)
            yield from _every_choice_has_a_case(op)
            yield from _generated_cases_are_legal(op, cases)
            yield from _point_inverts_cells(op, cases)
            yield from _cases_survive_a_workbook(op, cases)
    except InputError as error:
        yield str(error)


def _placed(op: type[Operator], cells: Mapping[str, object], ranks: int = WORLD_SIZES[0]) -> Operator:
    """On so many ranks, or on as many as the cells ask for."""
    operator = placed(op.from_row(Case.of(cells)), ranks)
    layout_of(operator)
    return operator


def _examples_are_legal(op: type[Operator]) -> Iterator[str]:
    for example in (*op.examples, *op.models):
        try:
            validate(_placed(op, example_cells(op, example)))
        except InputError as error:
            yield f"the example {example.label!r} is not legal: {error}"


def _illegal_examples_parse(op: type[Operator]) -> Iterator[str]:
    """A DFX case must reach the kernel, because the kernel is what has to refuse it."""
    for example in op.illegal:
        try:
            specs_of(_placed(op, example_cells(op, example)), 0)
        except InputError as error:
            yield f"the illegal example {example.label!r} cannot reach the kernel: {error}"


def _every_choice_has_a_case(op: type[Operator]) -> Iterator[str]:
    missing = [(name, value) for name, values in op.options.items() for value in values]
    cases = Draws(op, _SCOPE).pairs()
    while missing and (cells := next(cases, None)):
        point = _placed(op, cells).point()
        missing = [setting for setting in missing if setting not in point.items()]
    for name, value in missing:
        yield f"no legal case has {name}={value!r}"


def _generated_cases_are_legal(op: type[Operator], cases: Sequence[Cells]) -> Iterator[str]:
    """The generator changes a case's ranges after it has checked the case."""
    for cells in cases:
        try:
            validate(_placed(op, cells))
        except InputError as error:
            yield f"the generated case {cells['case_name']} is not legal: {error}"


def _point_inverts_cells(op: type[Operator], cases: Sequence[Cells]) -> Iterator[str]:
    for cells in cases:
        operator = _placed(op, cells)
        for column, again in op.cells({**operator.point(), "ranks": operator.ranks}).items():
            # The generator varies the ranges, which are no part of a point.
            if "range" not in column and again != cells.get(column):
                change = f"{column} {cells.get(column)!r} became {again!r}"
                yield f"point() is not the inverse of cells(): {change}"


def _cases_survive_a_workbook(op: type[Operator], cases: Sequence[Cells]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{op.name}.xlsx")
        write_workbook(path, {"Sheet1": cases}, op)
        rows = read_rows(path, "Sheet1")
    for cells, row in zip(cases, rows, strict=True):
        written, read = dict(op.from_row(Case.of(cells))), dict(op.from_row(row))
        for column in (column for column in written if repr(written[column]) != repr(read[column])):
            yield f"a workbook changes {column} from {written[column]!r} to {read[column]!r}"
