"""What every importer gives: rows that can run, and all that was assumed or dropped on the way."""

from dataclasses import dataclass, field

from mc2_harness.cases.case import Case
from mc2_harness.engine.planned import DEFAULT_WORLD_SIZE, parse, place
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import ranks_wanted
from mc2_harness.op_interface.seen_calls import CallReader, NoRow, Row, SeenCall


@dataclass
class Imported:
    """One case of a file."""

    label: str
    row: Row | None
    """None if it is dropped. The notes then say why."""
    notes: list[str] = field(default_factory=list)
    calls: int = 0
    microseconds: float = 0


def checked(row: Row) -> Operator:
    """The row on its ranks. Raises NoRow if `check` would refuse it."""
    case = parse(row.op, given := Case.of(row.cells, op=row.op.name))
    if case.operator:
        place(case, ranks_wanted(case.operator) or DEFAULT_WORLD_SIZE)
    if case.early_result or case.operator is None:
        reason = case.early_result.message if case.early_result else ""
        raise NoRow(f"as {row.op.name}{reason.removeprefix(given.origin.locate())}")
    return case.operator


def row_of(reader: CallReader, call: SeenCall) -> Row:
    """Raises NoRow. A file may hold anything in place of a size or a setting."""
    try:
        checked(row := reader.read(call))
    except (ArithmeticError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise (
            error if isinstance(error, NoRow) else NoRow(f"its values do not fit the operator: {error}")
        ) from None
    return row
