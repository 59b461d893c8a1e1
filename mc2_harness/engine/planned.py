"""One case on its way to the ranks: parsed, placed, or given its result at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mc2_harness.cases.case import Case
from mc2_harness.cases.columns import ColumnError, RowError
from mc2_harness.cases.unread import refuse_misplaced_cells
from mc2_harness.cases.workbook import operator_name
from mc2_harness.engine.case_form import form_of
from mc2_harness.errors import InputError
from mc2_harness.launch.topology import MOST_RANKS
from mc2_harness.op_interface.layout import Layout
from mc2_harness.op_interface.loading import Operators, operator_called
from mc2_harness.op_interface.mistakes import blaming
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import layout_of, placed, ranks_wanted, validate
from mc2_harness.op_interface.tracing import traits_of
from mc2_harness.results.record import CaseForm, Result, Status

DEFAULT_WORLD_SIZE = 8


@dataclass(slots=True)
class Planned:
    given: Case
    world_size: int = 0
    operator: Operator | None = None
    """The case, parsed and placed."""
    layout: Layout | None = None
    early_result: Result | None = None
    """Set when it cannot run."""

    @property
    def is_illegal(self) -> bool:
        """Whether the kernel is meant to refuse it."""
        expects_error = self.operator is not None and bool(self.operator.expect_error)
        return expects_error or self.given.illegal

    @property
    def form(self) -> CaseForm:
        """Of a placed case."""
        return form_of(self.operator) if self.operator else CaseForm()


def operator_of_workbook(path: Path, operators: Operators) -> type[Operator]:
    try:
        return operator_called(operator_name(path), operators)
    except InputError as error:
        if operators.problem_of(operator_name(path)):
            raise
        raise InputError(f"{path}: a workbook is named after its operator, and {error}") from None


def parse(op: type[Operator], row: Case) -> Planned:
    if row.not_run:
        return Planned(row, early_result=Result(status=Status(row.not_run[0]), message=row.not_run[1]))
    try:
        operator = op.from_row(row)
        refuse_misplaced_cells(row, op)
        if (ranks := ranks_wanted(operator) or 0) > MOST_RANKS:
            column = "world_size" if operator.world_size else "ep_size"
            column = "subgroups" if ranks // operator.subgroups <= MOST_RANKS else column
            raise RowError.at(row, ColumnError(column, f"{ranks} ranks are past the limit of {MOST_RANKS}"))
        return Planned(row, operator=operator)
    except RowError as error:
        return Planned(row, early_result=Result(status=Status.ERROR, message=str(error)))


def largest_world_size(cases: Sequence[Planned]) -> int:
    wanted = [ranks_wanted(case.operator) for case in cases if case.operator]
    return max(filter(None, wanted), default=DEFAULT_WORLD_SIZE)


def place(case: Planned, world_size: int, ep: int = 0, tp: int = 0, checks_cells: bool = True) -> Planned:
    """Gives the case its ranks. Without `checks_cells`, contradictory cells go on to the kernel."""
    case.world_size = world_size
    if case.operator is None:
        return case
    case.operator = operator = placed(case.operator, world_size, ep, tp)
    case.world_size = operator.ranks * operator.subgroups
    if case.world_size > world_size:
        message = f"it needs {case.world_size} ranks, and this run has {world_size}"
        case.early_result = Result(status=Status.SKIP, message=message)
        return case
    try:
        case.layout = layout_of(operator)
        if checks_cells:
            validate(operator)
            _try_hooks(operator)
        else:
            list(operator.inputs(0))
    except ColumnError as error:
        case.early_result = Result(status=Status.ERROR, message=str(RowError.at(case.given, error)))
    return case


def _try_hooks(operator: Operator) -> None:
    """The leader calls these later. An error in one must cost this case, and not the run."""
    traits_of(operator)
    with blaming(type(operator), "warnings"):
        list(operator.warnings())
    with blaming(type(operator), "runs_on"):
        for chip in operator.chips:
            operator.runs_on(chip)
