"""The workbooks that come with the tool, made from the operators' declarations."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from mc2_harness.cases.writer import Sheets, holds, write_workbook
from mc2_harness.devices.choice import CHIPS
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.loading import CANN_DEFECTS
from mc2_harness.op_interface.objections import chips_that_refuse
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import WORLD_SIZES, Cells, cells_of, example_cells, legal
from mc2_harness.op_interface.space import Example
from mc2_harness.results.files import replace_file, writing
from mc2_harness.tools.generate.draws import Draws, named_apart
from mc2_harness.tools.generate.replacements import as_first_shipped, lost_triggers, within_limits
from mc2_harness.tools.generate.scope import TALL_CASE_MB, Scope
from mc2_harness.tools.generate.triggers import Triggers

FOLDERS = {"excel": ("910B", "910C"), "david_excel": ("910D",)}
SMALL_CASE_MB = 1
TRIGGER_CASE_MB = 8


@dataclass(frozen=True)
class Shipped:
    op: type[Operator]
    path: Path
    sheets: Sheets

    def is_current(self) -> bool:
        return holds(self.path, self.sheets, self.op)

    def write(self) -> None:
        write_workbook(self.path, self.sheets, self.op)


class ShippedWaivers:
    def __init__(self, root: Path) -> None:
        self.path = root / CANN_DEFECTS.name

    def is_current(self) -> bool:
        with writing(self.path):
            return self.path.is_file() and self.path.read_bytes() == CANN_DEFECTS.read_bytes()

    def write(self) -> None:
        replace_file(self.path, CANN_DEFECTS.read_bytes())


def shipped_workbooks(
    operators: Mapping[str, type[Operator]], root: Path, suffix: str = ".xlsx"
) -> Iterator[Shipped]:
    for folder, chips in FOLDERS.items():
        for op in operators.values():
            if set(op.chips or [CHIPS[0]]) & set(chips):
                yield Shipped(op, root / folder / f"{op.name}{suffix}", sheets_of(op, chips))


def sheets_of(op: type[Operator], chips: Sequence[str] = ()) -> Sheets:
    first, scope = as_first_shipped(op), Scope(SMALL_CASE_MB, chips=chips)
    draws = Draws(first, scope)
    small = [
        *declared_cases(first, op.examples, scope),
        *islice(draws.pairs(), class_extras_of(op).most_pair_cases),
    ]
    small += islice(draws.endless(), max(class_extras_of(op).fewest_shipped_cases - len(small), 0))
    roomy = Scope(TRIGGER_CASE_MB, chips=chips, tall_budget_mb=TALL_CASE_MB)
    triggers = Triggers(first, roomy, small)

    def mended(cases: list[Cells]) -> list[Cells]:
        return within_limits(op, first, scope, cases)

    # New cases go last, so that the numbers of the others stay.
    drawn = named_apart([*_with_finite_third(small), *triggers.small(), *triggers.tall()])
    kept = mended(drawn)
    return {
        "Sheet1": drawn if kept == drawn else [*kept, *lost_triggers(op, roomy, kept)],
        "models": mended(named_apart(declared_cases(first, op.models, scope))),
        "exception": named_apart(_illegal_cases(op, scope)),
        "huge": mended(named_apart([*triggers.tall(affordable=False), *triggers.huge()])),
    }


def _with_finite_third(cases: list[Cells]) -> list[Cells]:
    """Established commands run case 3 alone. With NaN or inf inputs, it would check few elements."""
    finite = (
        index
        for index, cells in enumerate(cases[2:], 2)
        if not re.search(r"\b(nan|inf)\b", str([cells[name] for name in cells if "range" in name]))
    )
    if index := next(finite, None):
        cases[2], cases[index] = cases[index], cases[2]
    return cases


def declared_cases(op: type[Operator], examples: Sequence[Example], scope: Scope) -> list[Cells]:
    return [
        {"seed": seed, **example_cells(op, example)}
        for seed, example in enumerate(examples, 1)
        if _is_for(op, example_cells(op, example), scope)
    ]


def _illegal_cases(op: type[Operator], scope: Scope) -> list[Cells]:
    """Each belongs to the chips of the legal case that it spoils, unless one of them takes it."""
    return [
        cells
        for seed, example in enumerate(op.illegal, 1)
        if _is_for(op, cells_of(op, example.point), scope)
        and not _is_legal_on_some_chip(op, cells := {"seed": seed, **example_cells(op, example)}, scope)
    ]


def _is_for(op: type[Operator], cells: Cells, scope: Scope) -> bool:
    operator = legal(op, cells, WORLD_SIZES[0])
    return operator is None or scope.takes(operator, any_ranks=not cells["world_size"])


def _is_legal_on_some_chip(op: type[Operator], cells: Cells, scope: Scope) -> bool:
    """Whether it is illegal only for other chips than one of the scope's."""
    operator = legal(op, cells, WORLD_SIZES[0])
    return bool(operator and scope.allows(operator) and chips_that_refuse(operator))
