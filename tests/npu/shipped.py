"""The rows of the shipped first sheets, each on the fewest ranks that it can have on a chip."""

from mc2_harness.cases.workbook import operator_name, read_rows
from mc2_harness.engine.planned import parse, place
from mc2_harness.tools.generate.shipped import FOLDERS
from op_class.registry import operators
from tests.tool import ROOT


def shipped_rows(chip):
    """Cases for `sweep`, from the folder that serves the chip."""
    [folder] = [folder for folder, chips in FOLDERS.items() if chip in chips]
    for path in sorted((ROOT / folder).glob("*.xlsx")):
        op = operators()[operator_name(path)]
        for row in read_rows(path, "Sheet1"):
            yield op.name, row.cells | {"case_name": row.name, "world_size": _fewest_ranks(op, row, chip)}


def _fewest_ranks(op, row, chip):
    for ranks in sorted(size for size in op.chips.get(chip, [2]) if size > 1):
        case = place(parse(op, row), ranks)
        if case.world_size > ranks or not case.early_result:
            return case.world_size
    raise AssertionError(f"{row.name} fits no number of ranks: {case.early_result.message}")
