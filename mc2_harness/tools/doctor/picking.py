"""Picks a few small shipped cases that this chip and this number of ranks should pass."""

from collections.abc import Iterator

from mc2_harness.cases.case import Case
from mc2_harness.cases.workbook import ILLEGAL_SHEET
from mc2_harness.devices.entries import TORCH_NPU, npu_module_of
from mc2_harness.engine.planned import parse, place
from mc2_harness.op_interface.layout import Layout
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.objections import objections, why_absent
from mc2_harness.op_interface.operator import Operator
from mc2_harness.tools.doctor.checkup import Checkup
from mc2_harness.tools.doctor.install import operators_without_cann
from mc2_harness.tools.generate.operator_cases import sheet_cases
from mc2_harness.tools.generate.scope import Scope
from mc2_harness.tools.generate.shipped import SMALL_CASE_MB

LEGAL_SHEET = "Sheet1"
CASES_EACH = 3


def chosen_operators(checkup: Checkup) -> list[type[Operator]]:
    # A scene sets its variables before torch_npu is imported, so that import must wait.
    operators = operators_without_cann(checkup)
    return [operators[name] for name in checkup.names or operators]


def sound_operators(checkup: Checkup) -> Iterator[type[Operator]]:
    """Those that can try a scene. The first are the most common ones, which every scene supports."""

    def rarity(op: type[Operator]) -> tuple[bool, bool, int]:
        return npu_module_of(op.entry) != TORCH_NPU, op.uses_groups, -len(op.chips)

    for op in sorted(chosen_operators(checkup), key=rarity):
        if op.name not in checkup.known.unsound_operators and cases_of(checkup, op):
            yield op


def cases_of(checkup: Checkup, op: type[Operator], sheet: str = LEGAL_SHEET) -> list[Case]:
    """Making a sheet takes about a second, so the later steps get the same cases."""
    known = checkup.known
    if (op.name, sheet) not in known.cases:
        is_empty = why_absent(op, known.target) or (sheet == ILLEGAL_SHEET and not op.illegal)
        known.cases[op.name, sheet] = [] if is_empty else _pick(op, sheet, known.target, known.ranks)
    return known.cases[op.name, sheet]


def _pick(op: type[Operator], sheet: str, target: Target, ranks: int) -> list[Case]:
    is_legal, by_layout = sheet == LEGAL_SHEET, dict[Layout, list[Case]]()
    for given in sheet_cases(op, None if is_legal else sheet, target.family):
        case = place(parse(op, given), ranks, checks_cells=is_legal)
        if case.early_result or not (case.operator and case.layout):
            continue
        if not is_legal or (
            Scope(SMALL_CASE_MB).affords(case.operator) and not objections(case.operator, target)
        ):
            # A record tells the cases of one run apart by their workbook and their number.
            origin = given.origin.model_copy(update={"workbook": op.name})
            by_layout.setdefault(case.layout, []).append(given.model_copy(update={"origin": origin}))
    # Each further layout costs a start of the workers.
    cases = by_layout.get(Layout(ranks)) or next(iter(by_layout.values()), [])
    return cases[:: max(len(cases) // CASES_EACH, 1)][:CASES_EACH]
