"""Whom the doctor suspects for a case that did not pass."""

import pytest

from mc2_harness.results.ascend_logs.codes import meaning
from mc2_harness.results.record import CaseRecord
from mc2_harness.tools.doctor.causes import problems_of

PLACE = {"workbook": "", "sheet": "Sheet1", "case_name": "c", "case_number": 1, "fingerprint": ""}
RUN = {"scene": "npu", "device": "npu", "world_size": 2, "repro": "mc2-test --op A"}


def record(status, message="", op="A", **fields):
    return CaseRecord(**PLACE, **RUN, op=op, status=status, message=message, **fields)


def raised(text, phase="fused"):
    """The message of a long exception keeps only the meaning of its code."""
    return f"rank 0 raised RuntimeError in phase '{phase}': ...{meaning(text)}"


@pytest.mark.parametrize(
    ("status", "message", "suspect", "advice"),
    [
        ("FAIL", "rows 0-3 are wrong", "the kernel", "Rerun: mc2-test --op A"),
        ("TIMEOUT", "rank 1 did not finish within 60 s in phase 'fused'", "the kernel", "author"),
        ("ERROR", raised("error code is 507015"), "the kernel", "author"),
        ("ERROR", raised("error code is 161002"), "this tool", "considers legal"),
        ("ERROR", raised("error code is 561003"), "the install", "Install a CANN"),
        ("ERROR", raised("HCCL_BUFFSIZE is too SMALL"), "the install", "Raise HCCL_BUFFSIZE"),
        ("ERROR", raised("EL0004: none left", "cascade"), "the install", "npu-smi"),
        ("ERROR", "in phase 'fused': Unknown keyword argument 'y_dtype'", "the install", "torch_npu"),
        ("TIMEOUT", "ranks 0-1 did not finish within 60 s in phase 'cascade'", "the install", "explain"),
        ("ERROR", "the cascade cannot serve as a benchmark", "this tool", "archive"),
        ("CRASH", "rank 0 died of SIGSEGV in phase 'truth'", "this tool", "archive"),
    ],
)
def test_the_suspect_follows_from_the_code_and_the_phase(status, message, suspect, advice):
    [problem] = problems_of([record("PASS"), record(status, message)])
    assert (problem.level, problem.suspect.value) == ("FAIL", suspect) and advice in problem.advice


def test_a_listed_defect_is_known_and_hides_no_other_failure():
    known, new = problems_of([record("FAIL", waiver="drops the bias"), record("FAIL"), record("FAIL")])
    assert (known.level, new.level) == ("KNOWN", "FAIL")
    assert "drops the bias" in known.advice and "and 1 more" in new.what


def test_the_tool_is_suspected_when_no_operator_passes():
    failures = [record("FAIL", op=op) for op in "ABC"]
    assert {each.suspect.value for each in problems_of(failures)} == {"this tool"}
    assert {each.suspect.value for each in problems_of([*failures, record("PASS")])} == {"the kernel"}
