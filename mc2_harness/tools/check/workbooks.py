"""Finds what is wrong with a workbook, without starting a rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from mc2_harness.cases.case import Case
from mc2_harness.cases.unread import about_unread_files, unread_columns
from mc2_harness.cases.workbook import find_workbooks, read_sheets
from mc2_harness.engine import planned
from mc2_harness.errors import InputError
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.loading import Operators
from mc2_harness.op_interface.objections import of_chip, of_every_chip
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import ranks_wanted
from mc2_harness.tools.generate.scope import Scope


@dataclass
class Findings:
    cases: int = 0
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_paths(paths: Sequence[Path], operators: Operators, scope: Scope) -> Iterator[Findings]:
    """One for each workbook, and one for the other files of the folders."""
    for path in find_workbooks(paths, operators.may_have):
        yield check_workbook(path, operators, scope)
    try:
        yield Findings(warnings=about_unread_files(paths, operators, operators.may_have))
    except InputError as error:
        yield Findings(errors=[str(error)])


def check_workbook(path: Path, operators: Operators, scope: Scope) -> Findings:
    findings = Findings()
    try:
        sheets = read_sheets(path)
        op = planned.operator_of_workbook(path, operators)
    except InputError as error:
        return Findings(errors=[str(error)])
    for sheet in sheets.values():
        findings.warnings += sheet.warnings + unread_columns(sheet.cases, op)
        _check_sheet(op, sheet.cases, scope, findings)
    if not findings.cases:
        findings.errors.append(f"{path} holds no case")
    return findings


def _check_sheet(op: type[Operator], rows: Sequence[Case], scope: Scope, findings: Findings) -> None:
    findings.cases += len(rows)
    cases = [planned.parse(op, row) for row in rows]
    world_size = scope.world_size or planned.largest_world_size(cases)
    for case in cases:
        if case.operator:
            planned.place(case, ranks_wanted(case.operator) or world_size, checks_cells=not case.is_illegal)
            if not case.early_result and not case.is_illegal:
                findings.warnings += [
                    f"{case.given.origin.locate()}: {text}" for text in _doubts(case.operator, scope)
                ]
        if case.early_result:
            findings.errors.append(case.early_result.message)


def _doubts(operator: Operator, scope: Scope) -> Iterator[str]:
    """With several chips, a case needs only one that takes it."""
    yield from of_every_chip(operator, Target(cann=scope.cann))
    by_chip = [list(of_chip(operator, target)) for target in scope.targets(type(operator))]
    if all(by_chip):
        yield from dict.fromkeys(chain.from_iterable(by_chip))
