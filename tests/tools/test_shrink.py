import re

import pytest

from mc2_harness.cases.case import Case
from mc2_harness.cases.workbook import read_rows
from mc2_harness.cases.writer import write_workbook
from mc2_harness.op_interface.placement import placed
from mc2_harness.op_interface.points import example_cells
from mc2_harness.op_interface.space import Example
from mc2_harness.op_interface.tracing import traits_of
from mc2_harness.tools.generate.shipped import sheets_of
from mc2_harness.tools.shrink.search import Search
from tests.points import row_of
from tests.standin.machine import Fault, StandIn
from tests.tool import ROOT, call, launch
from tests.tools.subjects import ALL_REDUCE, OPERATORS

KERNELS = ROOT / "tests/tools/faulty_kernels.py"
POINT = {"m": 150, "k": 300, "n": 90, "dtype": "bf16", "transposed": True, "bias": True, "batch": 2}
OWN_DATA = {"seed": 77, "input_tensor_range": [(0, 1), (-2, 2), (1, 3)]}


def smallest(op, row, ranks, fails):
    search = Search(row, placed(op.from_row(row), ranks), lambda operator, _: fails(operator))
    search.run()
    return search.operator


def test_the_search_finds_thresholds_remainders_and_the_options_that_matter():
    def fails(operator):
        point = operator.point()
        return (
            point["m"] > 70 and point["k"] > 128 and point["k"] % 16 and point["bias"] and operator.ranks > 2
        )

    found = smallest(ALL_REDUCE, row_of(ALL_REDUCE, POINT, **OWN_DATA), 8, fails)
    plainest = {"dtype": "fp16", "transposed": False, "batch": None}
    assert found.point() == {"m": 71, "k": 129, "n": 1, "bias": True, **plainest}
    assert (found.ranks, found.seed, found.input_tensor_range) == (4, 77, ((0, 1), (-2, 2), (1, 3)))


def test_the_search_stays_within_the_documented_limits():
    op = OPERATORS["aclnnMatmulReduceScatter"]
    found = smallest(op, row_of(op, {"m": 64, "k": 1000, "n": 50}), 8, lambda _: True)
    assert (found.ranks, found.input_tensor_shape) == (2, ((2, 256), (256, 1)))


def test_a_row_that_no_smaller_one_fails_like_is_kept():
    row = row_of(ALL_REDUCE, POINT)
    assert smallest(ALL_REDUCE, row, 2, lambda _: False).point() == POINT


@pytest.mark.parametrize("op", OPERATORS.values(), ids=OPERATORS)
@pytest.mark.slow
def test_every_operator_shrinks(op):
    row = Case.of(sheets_of(op)["Sheet1"][19])
    given = placed(op.from_row(row), 8)
    found = smallest(op, row, 8, lambda _: True)
    assert found.ranks <= min(4, given.ranks)
    assert traits_of(found).workload.input_bytes < traits_of(given).workload.input_bytes


def shrink(folder, *flags, point=POINT, **options):
    book = folder / "aclnnMatmulAllReduce.xlsx"
    case = example_cells(ALL_REDUCE, Example("bug", point, OWN_DATA))
    write_workbook(book, {"Sheet1": [case]}, ALL_REDUCE)
    status, output = launch(folder, "shrink", "--xlsx", book, *flags, **options).status_and_output
    return status, output, folder / "shrunk/mar_bug"


@pytest.mark.slow
def test_a_wrong_result_becomes_a_row_and_a_script_that_passes_once_it_is_fixed(tmp_path):
    flags = ["--kernels", KERNELS, "--device", "cpu", "--world_size", 4]
    status, output, report = shrink(tmp_path, *flags, FAULT="lost_rank")
    assert status == 0 and "which reproduces it" in output, output
    [row] = read_rows(report / "aclnnMatmulAllReduce.xlsx", None)
    found = ALL_REDUCE.from_row(row)
    assert (found.world_size, found.seed, found.is_trans_b, found.is_bias) == (2, 77, True, False)
    assert (found.x1.shape, found.x2.shape) == ((70, 2), (2, 2))

    script = report / "reproduce.py"
    assert not re.search(r"(import|from) (mc2_harness|op_class|numpy)", script.read_text())
    status, output = launch(report, program=script, FAULT="lost_rank").status_and_output
    assert status == 1 and re.search(r"rank 0: call 1, output: \d+ of \d+ elements are wrong", output), output
    assert launch(report, program=script, FAULT="").status_and_output == (0, "PASS\n")
    assert launch(report, "no_such_kernels.py", program=script).status == 2


@pytest.mark.slow
def test_the_script_replays_an_entry_that_is_a_class(tmp_path):
    op = OPERATORS["EngramFetch"]
    case = example_cells(op, Example("bug", {"ranks": 1, "entries": 9, "tokens": 9}))
    write_workbook(tmp_path / "EngramFetch.xlsx", {"Sheet1": [case]}, op)
    words = ["shrink", "--xlsx", tmp_path, "--kernels", KERNELS, "--device", "cpu"]
    status, output = launch(tmp_path, *words, FAULT="first_row").status_and_output
    assert status == 0 and "which reproduces it" in output, output
    assert launch(tmp_path, program="shrunk/ef_bug/reproduce.py", FAULT="").status_and_output == (0, "PASS\n")


@pytest.mark.slow
def test_the_script_expects_an_input_that_is_overwritten_to_change(tmp_path):
    op = OPERATORS["aclnnMatmulAllReduceAddRmsNorm"]
    case = example_cells(op, Example("bug", {"ranks": 1, "m": 2, "k": 8, "n": 8, "in_place": True}))
    write_workbook(tmp_path / "aclnnInplaceMatmulAllReduceAddRmsNorm.xlsx", {"Sheet1": [case]}, op)
    words = ["shrink", "--xlsx", tmp_path, "--kernels", KERNELS, "--device", "cpu"]
    status, output = launch(tmp_path, *words, FAULT="not_in_place").status_and_output
    assert status == 0 and "which reproduces it" in output, output
    script = "shrunk/mararn_bug/reproduce.py"
    assert launch(tmp_path, program=script, FAULT="").status_and_output == (0, "PASS\n")


@pytest.mark.slow
def test_an_exception_is_not_traded_for_another(tmp_path):
    flags = ["--kernels", KERNELS, "--device", "cpu", "--world_size", 1]
    status, output, report = shrink(tmp_path, *flags, FAULT="raises")
    assert status == 0 and "smallest: fp16_m1_k41_n1 on 1 rank(s)" in output, output
    assert "which reproduces it" in output
    assert "npu_mm_all_reduce_base(<float16 [1, 41]>" in (report / "reproduce.py").read_text()


@pytest.mark.slow
def test_the_budget_ends_the_search_of_a_hang(tmp_path):
    flags = ["--kernels", KERNELS, "--device", "cpu", "--world_size", 1, "--timeout", 2, "--time-budget", 0.1]
    status, output, _ = shrink(tmp_path, *flags, FAULT="hangs")
    assert status == 0 and "time budget ran out" in output and "which reproduces it" in output, output


@pytest.mark.slow
def test_a_passing_case_is_refused(tmp_path):
    status, output, report = shrink(tmp_path, "--device", "cpu", "--world_size", 1)
    assert status == 2 and "does not fail" in output and not report.exists()


@pytest.mark.slow
def test_the_script_calls_torch_npu(tmp_path):
    broken = StandIn(tmp_path / "broken", faults=(Fault("aclnnMatmulAllReduce", "wrong"),))
    point = {"m": 4, "k": 256, "n": 8, "transposed": True}
    flags = ["--world_size", 2, "--time-budget", 0.001]
    status, output, report = shrink(tmp_path, *flags, env=broken.environment(), point=point)
    assert status == 0 and "which reproduces it" in output, output
    fixed = StandIn(tmp_path / "fixed")
    status, output = launch(
        report, program=report / "reproduce.py", env=fixed.environment()
    ).status_and_output
    assert status == 0 and len(fixed.calls("aclnnMatmulAllReduce", rank=0)) == 2, output


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "takes one case, not 62"), (["--cases", 1, "--scene", "performance"], "needs a scene that judges")],
)
def test_what_cannot_be_shrunk_is_refused(capsys, flags, message):
    book = ROOT / "excel/aclnnMatmulAllReduce.xlsx"
    status, output = call(capsys, "shrink", "--xlsx", book, "--device", "cpu", *flags)
    assert status == 2 and message in output
