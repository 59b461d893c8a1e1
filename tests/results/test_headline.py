"""The first line of the page, without a browser."""

import pytest

from mc2_harness.results.pages.headline import headline_of
from mc2_harness.results.record import Failure, Status
from mc2_harness.results.report.merge import merge
from mc2_harness.results.store import load_run
from mc2_harness.results.timing import Change
from tests.results.samples import record, stored_run, timing


def said(merged):
    headline = headline_of(merged)
    return headline.tone, headline.title


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("good", "Green: 1 passed")),
        ({"status": Status.CRASH}, ("bad", "Red: 1 failure")),
        ({"timing": timing(change=Change(verdict="slower", ratio=23))}, ("bad", "Red: 1 regression")),
        ({"earlier_failures": [Failure(status=Status.FAIL)]}, ("bad", "Red: 1 flaky case")),
        ({"purpose": "inputs"}, ("plain", "No verdict: inputs were saved, and nothing was judged")),
        ({"status": Status.SKIP}, ("bad", "Red: results are missing or do not fit together")),
    ],
)
def test_each_cause_has_its_words(tmp_path, fields, expected):
    assert said(merge([stored_run(tmp_path, [record(1, **fields)])])) == expected


def test_a_planned_case_without_a_result_is_missing_and_no_failure(tmp_path):
    run = stored_run(tmp_path, [record(1), record(2)])
    results = run.folder / "results.jsonl"
    results.write_text(results.read_text().splitlines(keepends=True)[0])
    assert said(merge([load_run(run.folder)])) == ("bad", "Red: 1 missing result")


@pytest.mark.parametrize("tonight", [[record(1)], [record(1), record(2, Status.SKIP)]])
def test_a_case_that_ran_only_in_the_baseline_is_not_green(tmp_path, tonight):
    before = stored_run(tmp_path, [record(1), record(2)])
    assert said(merge([stored_run(tmp_path, tonight)], [before]))[0] == "warn"


@pytest.mark.parametrize(
    ("tonight", "warning"),
    [
        (record(1, timing=timing(300, 450)), "1 case(s) take longer than before"),
        (record(1, timing=timing(2000), fingerprint="edited"), "1 of 1 timing(s) could not be compared"),
    ],
)
def test_a_timing_that_the_gate_cannot_judge_is_not_green(tmp_path, tonight, warning):
    before = stored_run(tmp_path, [record(1, timing=timing())])
    merged = merge([stored_run(tmp_path, [tonight])], [before])
    assert said(merged)[0] == "warn" and merged.warnings[0].startswith(warning)
