"""Every row of the shipped first sheets, on each chip, through the real torch_npu.

The stand-in's refusals are written apart from the operators' limits, so here each checks the other.
A chip takes one launch, with the operators that are selected: `-k "910C and AlltoAll"` runs only those.
"""

import re
from collections import Counter
from functools import cache

import pytest

from mc2_harness.cases.workbook import operator_name, read_rows
from mc2_harness.engine.planned import parse, place
from mc2_harness.op_interface.loading import CANN_DEFECTS
from mc2_harness.tools.generate.shipped import FOLDERS
from op_class.registry import operators
from tests.npu.sweeps import sweep
from tests.standin import build
from tests.standin.machine import StandIn
from tests.tool import ROOT

pytestmark = pytest.mark.slow

WORKBOOKS = {
    (chip, operator_name(path)): path
    for folder, chips in FOLDERS.items()
    for chip in chips
    for path in sorted((ROOT / folder).glob("*.xlsx"))
}
# The operators whose kernels have a defect in the stand-in, as they have in CANN.
DEFECTIVE = {
    ("910B", "aclnnGroupedMatMulAllReduce"),
    ("910B", "aclnnMatmulReduceScatterV2"),
    ("910C", "aclnnMatmulReduceScatterV2"),
    ("910D", "EngramFetch"),
}


def rows_of(chip, name):
    for row in read_rows(WORKBOOKS[chip, name], "Sheet1"):
        ranks = _fewest_ranks(operators()[name], row, chip)
        yield name, row.cells | {"case_name": row.name, "world_size": ranks}


def _fewest_ranks(op, row, chip):
    for ranks in sorted(size for size in op.chips.get(chip, [2]) if size > 1):
        case = place(parse(op, row), ranks)
        if case.world_size > ranks or not case.early_result:
            return case.world_size
    raise AssertionError(f"{row.name} fits no number of ranks: {case.early_result.message}")


@pytest.fixture(scope="module")
def on(tmp_path_factory, request):
    selected = [item.callspec.params for item in request.session.items if item.module is request.module]

    @cache
    def swept(chip):
        standin = StandIn(tmp_path_factory.mktemp(chip), chip, packages=True)
        rows = [row for each in selected if each["chip"] == chip for row in rows_of(chip, each["op"])]
        ranks = max(cells["world_size"] for _, cells in rows)
        # A rank that waits for torch_npu's queue spins, and takes the core from the rank that it waits for.
        environment = standin.environment() | {"TASK_QUEUE_ENABLE": "0"}
        return sweep(standin, rows, "--waivers", CANN_DEFECTS, ranks=ranks, environment=environment)

    return swept


@cache
def _entries_of_the_wheel():
    schemas = build.wheel() / "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
    return set(re.findall(r"func: (\w+)", schemas.read_text()))


def outcome_of(record):
    if record.status != "SKIP":
        return "PASS" if record.status == "PASS" else "defect" if record.waiver else "unexplained"
    entry, lacks_entry, _ = record.message.partition(" needs the package torch_npu")
    if lacks_entry and entry not in _entries_of_the_wheel():
        return "no entry"
    # A gap in the stand-in is no reason to skip.
    is_refused = "The kernel refused it" in record.message and "stand-in" not in record.message
    return "refused" if is_refused else "unexplained"


def _marks(chip, op):
    """Old releases of torch_npu do not know 910D, and for MoE they call symbols that the stand-in lacks."""
    return pytest.mark.compat if chip == "910B" and "Moe" not in op else ()


@pytest.mark.parametrize(("chip", "op"), [pytest.param(*key, marks=_marks(*key)) for key in WORKBOOKS])
def test_each_row_passes_or_is_refused_or_meets_a_listed_defect(on, chip, op):
    swept = on(chip)
    records = [record for record in swept.run.records if record.op == op]
    counts = Counter(map(outcome_of, records))
    print(chip, op, dict(counts))
    assert [(r.case_name, r.message) for r in records if outcome_of(r) == "unexplained"] == []
    assert len(records) == len(read_rows(WORKBOOKS[chip, op], "Sheet1"))
    if not counts["no entry"]:
        assert bool(counts["defect"]) == ((chip, op) in DEFECTIVE)
        assert bool(counts["PASS"]) == (chip in operators()[op].chips)
    for record in records:
        if record.status == "PASS":
            assert swept.calls(record.case_name, record.symbol, f"aclnn{record.symbol}"), record
