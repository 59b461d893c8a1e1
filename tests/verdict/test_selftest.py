import re
import subprocess
import sys
from typing import get_args

import pytest

from mc2_harness.results.record import Fault
from mc2_harness.tools.selftest.faults import FAULTS
from mc2_harness.tools.selftest.injector import FaultInjector
from op_class.registry import operators
from tests.operators.quant_rows import operator_at
from tests.operators.thread_ranks import on_ranks
from tests.tool import ROOT, launch


def figures(process):
    line = re.search(r"default +(\d+)/(\d+) +(\d+)/\d+ +(\d+) +(\d+)/(\d+)", process.stdout)
    assert line, process.stdout + process.stderr
    return dict(
        zip(
            ("caught", "faults", "named", "misnamed", "alarms", "correct"),
            map(int, line.groups()),
            strict=True,
        )
    )


def assert_flawless(process):
    found = figures(process)
    assert process.status == 0, process.stdout
    assert found["caught"] == found["faults"] > 0
    assert found["named"] >= 0.9 * found["faults"]
    assert found["misnamed"] == found["alarms"] == 0 < found["correct"]


def test_every_word_of_the_vocabulary_has_a_seeded_fault():
    assert {wrapper.fault for wrapper in FAULTS} == set(get_args(Fault)) - {"unknown"}


@pytest.mark.parametrize("owner", [0, 1])
def test_a_fault_is_seeded_in_the_rank_whose_rows_are_asked_for(owner):
    operator = operator_at("EngramFetch", {"entries": 8, "tokens": 1}, indices=[[8 * owner]] * 2)
    senders = on_ranks(operator, lambda case: FaultInjector(operator, case.rank, FAULTS[0]).is_sender)
    assert senders == [owner == 0, owner == 1]


def test_a_product_of_one_column_is_altered_and_not_the_gathered_copy():
    operator = operator_at("aclnnAllGatherMatmulV2", {"n": 1, "gather_output": True})
    altered = on_ranks(operator, lambda case: FaultInjector(operator, case.rank, FAULTS[0]).main)
    assert altered == ["output", "output"]


@pytest.mark.slow
def test_every_fault_is_caught_in_every_operator(tmp_path):
    process = launch(tmp_path, "selftest")
    assert_flawless(process)
    for name in operators():
        assert re.search(rf"^{name}: [1-9]\d+ trials", process.stdout, re.MULTILINE)


@pytest.mark.slow
def test_the_large_case_path_is_no_weaker(tmp_path):
    assert_flawless(launch(tmp_path, "selftest", "aclnnMatmulAllReduce", "--sampled", "--world_size", 4))


@pytest.mark.slow
def test_no_fault_is_seeded_where_no_rank_has_an_output(tmp_path):
    assert_flawless(launch(tmp_path, "selftest", "EngramFetch", "--world_size", 1))


@pytest.mark.slow
def test_a_broken_kernel_fails_the_selftest(tmp_path):
    (tmp_path / "broken.py").write_text(
        "def npu_mm_all_reduce_base(x1, x2, hcom, **_):\n    return x1 @ x2\n"
    )
    process = launch(tmp_path, "selftest", "aclnnMatmulAllReduce", "--kernels", "broken.py")
    assert process.status == 1
    assert "a kernel that is the device's own: FAIL: missing-rank" in process.stdout


@pytest.mark.slow
def test_correct_kernels_raise_no_alarm_on_awkward_cases():
    command = [sys.executable, "-m", "benchmarks.false_alarms", "200"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.stdout.startswith("0 of 200 runs did not pass"), process.stdout + process.stderr
