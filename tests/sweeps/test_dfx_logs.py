"""What log lines can and cannot do for an illegal row."""

import pytest

from mc2_harness.cases.case import Case
from mc2_harness.engine.outcomes import result_of
from mc2_harness.engine.planned import parse
from mc2_harness.launch.outcome import Outcome, RankReport
from mc2_harness.results.ascend_logs.lines import CaseErrors
from mc2_harness.scenes.dfx.refusals import judge_dfx
from op_class.registry import operators
from tests.sweeps.books import ALL_REDUCE, case


def logged(pid, text):
    return f"some.log:1:[ERROR] OP({pid},python):2025-01-08-10:00:00.000.000 {text}"


def status(texts, logs, expected=None):
    row = Case.of(case("illegal", expect_error=expected), illegal=True)
    reports = [
        RankReport(rank, "raised", "fused", "RuntimeError", text, pid=100 + rank)
        for rank, text in enumerate(texts)
    ]
    outcome = Outcome("error", [], [0, 1], texts[0], 0, reports)
    planned = parse(operators()[ALL_REDUCE], row)
    return judge_dfx(planned, outcome, result_of(outcome, []), logs, "npu").status


@pytest.mark.parametrize(
    ("pids", "expected", "verdict"),
    [
        ((100, 101), None, "PASS"),
        ((100, 101), 161002, "PASS"),
        ((100,), None, "ERROR"),
        ((100,), 161002, "FAIL"),
    ],
)
def test_a_plog_line_speaks_for_its_own_rank_only(pids, expected, verdict):
    logs = CaseErrors(plog=[logged(pid, "errno[161002] k is wrong") for pid in pids])
    assert status(["the call failed"] * 2, logs, expected) == verdict


def test_a_fault_that_only_the_device_logs_is_no_pass():
    texts = ["the call failed, error code is 561000"] * 2
    assert status(texts, CaseErrors(), 561000) == "PASS"
    assert status(texts, CaseErrors(device=[logged(7, "aicpu exception")]), 561000) == "ERROR"
