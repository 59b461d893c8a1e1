from collections import Counter
from itertools import islice

import pytest

from mc2_harness.cases.values import DATA_KINDS
from mc2_harness.cases.workbook import read_rows
from mc2_harness.engine.config import RunConfig
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.objections import objections
from mc2_harness.scenes.table import SCENES
from mc2_harness.tools.hunt.batches import drawn_cases
from tests.golden import plugin_ops
from tests.tool import ROOT, call, launch, statuses
from tests.tools.subjects import ALL_REDUCE, OPERATORS

KERNELS = ROOT / "tests/tools/hunted_kernels.py"


def drawn(op, count, seed=0, ranks=4, **flags):
    return list(islice(drawn_cases(op, RunConfig(SCENES["npu"], **flags), ranks, Target(), seed), count))


def hunt(folder, fault, *words):
    flags = ["--kernels", KERNELS, "--world_size", 2, "--time-budget", 600, *words]
    status, output = launch(folder, "hunt", ALL_REDUCE.name, *flags, FAULT=fault).status_and_output
    return status, output, sorted(folder.glob("shrunk/*/*.xlsx"))


def test_the_seed_decides_the_cases():
    first, again, other = ([case.given.cells for case in drawn(ALL_REDUCE, 45, seed)] for seed in (1, 1, 2))
    assert first == again and not any(cells in other for cells in first)


def test_the_first_cases_hold_each_kind_of_shape_data_and_call():
    operators = [case.operator for case in drawn(ALL_REDUCE, 80)]
    points = [operator.point() for operator in operators]
    assert {operator.data for operator in operators} == set(DATA_KINDS)
    assert Counter((each.subgroups, each.ranks) for each in operators) == {(1, 4): 66, (2, 2): 14}
    assert any(each.stress for each in operators) and any(each.weight_same for each in operators)
    assert any(point["m"] > 2**16 for point in points)
    assert any(point["m"] == 1 and point["k"] > 4096 for point in points)


def test_flags_hold_for_every_case_and_become_cells():
    cases = drawn(ALL_REDUCE, 40, data="edges", subgroups=4, arithmetic="flush")
    names = ("data", "subgroups", "arithmetic", "world_size")
    assert {tuple(case.given.cells[name] for name in names) for case in cases} == {("edges", 4, "flush", 1)}


@pytest.mark.slow
@pytest.mark.parametrize("op", [*OPERATORS.values(), plugin_ops.SwigluMlp], ids=lambda op: op.name)
def test_every_operator_gets_legal_cases(op):
    for case in drawn(op, 40):
        assert case.early_result is None and not objections(case.operator, Target()), case.given.name


@pytest.mark.slow
def test_a_right_kernel_gives_0_and_what_was_covered(tmp_path):
    status, output, books = hunt(tmp_path, "", "--count", 12)
    assert (status, books) == (0, []), output
    assert "12 passed, 0 failed" in output and "edges (" in output and "dtype 2 of 2" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "count", "cells"),
    [("drops_nan", 1, {"data": "edges", "subgroups": None}), ("global_rank", 9, {"subgroups": 2})],
)
def test_a_find_is_shrunk_to_a_row_that_fails_with_no_other_flag(tmp_path, fault, count, cells):
    status, output, [book] = hunt(tmp_path, fault, "--count", count)
    [row] = read_rows(book, None)
    assert status == 1 and {name: row.cells.get(name) for name in cells} == cells, output
    assert max(ALL_REDUCE.from_row(row).x2.shape) < 8
    records = launch(tmp_path, "--xlsx", book, "--kernels", KERNELS, FAULT=fault).records
    assert list(statuses(records).values()) == ["FAIL"]


@pytest.mark.slow
def test_a_failure_that_needs_earlier_cases_keeps_them(tmp_path):
    status, output, [book] = hunt(tmp_path, "third_shape", "--count", 3)
    assert status == 1 and "does not fail alone" in output
    records = launch(tmp_path, "--xlsx", book, "--kernels", KERNELS, FAULT="third_shape").records
    assert list(statuses(records).values()) == ["PASS", "PASS", "FAIL"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["aclnnAllGatherMatmul", "--kernels", KERNELS], "replaces no kernel"),
        (["SumOfData", "--plugin", plugin_ops.__file__], "no case reached a verdict"),
    ],
)
def test_a_hunt_that_tests_nothing_is_not_green(tmp_path, words, message):
    status, output = launch(tmp_path, "hunt", *words, "--world_size", 2, "--count", 2).status_and_output
    assert status == 2 and message in output, output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["aclnnMatmulAllReduc"], "Did you mean aclnnMatmulAllReduce?"),
        ([ALL_REDUCE.name, "--count", 0], "at least one case"),
        ([ALL_REDUCE.name, "--time-budget", 0], "positive number"),
        ([ALL_REDUCE.name, "--scene", "performance"], "judges the kernel's result"),
    ],
)
def test_bad_requests_are_refused(capsys, words, message):
    status, output = call(capsys, "hunt", *words)
    assert status == 2 and message in output
