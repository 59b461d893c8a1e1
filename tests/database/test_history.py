from datetime import datetime, timedelta, timezone

import pytest

from mc2_harness.results.database.connection import Database
from mc2_harness.results.database.trends import load_histories
from mc2_harness.results.database.upload import upload
from mc2_harness.results.record import Margin, Status
from mc2_harness.results.store import Run
from tests.results.samples import info, record, timing

STATUSES = {".": Status.PASS, "F": Status.FAIL, "T": Status.TIMEOUT, "s": Status.SKIP}


@pytest.fixture
def night(tmp_path):
    def store(day, records, cann="8.0", **fields):
        started = datetime(2025, 1, 1, tzinfo=timezone.utc) + timedelta(days=day)
        run = Run(
            tmp_path, info(id=f"night{day}", started=started, versions={"cann": cann}, **fields), records
        )
        upload(run, Database(None, tmp_path))

    return store


@pytest.fixture
def histories(tmp_path):
    return lambda days=90: load_histories(Database(None, tmp_path), days)


def test_failures_are_dated_by_when_they_ran_not_when_they_were_uploaded(url, night, cli):
    cases = {"steady": "....", "Steady": "..FT", "flaky": ".F..", "fixed": "FF..", "hidden": "FFss"}
    for day in (3, 1, 0, 2):
        records = [record(n, STATUSES[cases[name][day]], case_name=name) for n, name in enumerate(cases)]
        night(day, records, cann="8.1" if day == 3 else "8.0")
    output = cli("history")
    failing, flaky = output.split("Flaky")
    assert "Failing: 2 of 5" in failing and "TIMEOUT since run night3, 1 run(s)" in failing
    assert "a new failure: it was FAIL in run night2; then cann 8.0 -> 8.1" in failing
    assert "FAIL since run night0, 2 run(s)" in failing
    assert "last passed in run night1; then the same versions" in failing and "no pass in" in failing
    assert flaky.startswith(": 1 of 5 cases\n  flaky ")
    assert "cann 8.0 -> 8.1" in cli("history", "steady") and "TIMEOUT" not in cli("history", "steady")
    assert "no result for absent" in cli("history", "absent", status=2)
    assert "of other" in cli("history", "--op", "other", status=2)


def test_a_failure_that_came_and_went_with_a_library_is_not_flaky(night, histories, cli):
    night(0, [record(1)], cann="8.0")
    night(1, [record(1, Status.FAIL)], cann="8.1")
    assert "then cann 8.0 -> 8.1" in cli("history")
    night(2, [record(1)], cann="8.2")
    assert not histories()[0].is_flaky


@pytest.mark.parametrize(
    ("of_record", "of_run"),
    [
        ({"device": "cpu"}, {}),
        ({"scene": "graph"}, {}),
        ({"world_size": 8}, {}),
        ({"purpose": "inputs"}, {}),
        ({}, {"chip": "910D"}),
        ({}, {"standard": "other"}),
        ({}, {"command": ["mc2-test", "--kernels", "mine.py"]}),
    ],
)
def test_a_pass_elsewhere_does_not_end_a_failure(of_record, of_run, night, histories):
    night(0, [record(1, Status.FAIL)])
    night(1, [record(1, **of_record)], **of_run)
    assert [outcome.status for outcome in histories()[0].outcomes] == ["FAIL"]


def test_rows_may_move_share_a_name_or_be_edited(night, histories):
    for day, fingerprints in enumerate(["abc", "bad"]):
        night(day, [record(n, case_name="same", fingerprint=each) for n, each in enumerate(fingerprints)])
    assert [[outcome.case_number for outcome in each.outcomes] for each in histories()] == [
        [0, 1],
        [1, 0],
        [2],
    ]


def test_only_recent_runs_count(night, histories):
    for day in (0, 95, 100):
        night(day, [record(1)])
    assert [len(histories(days)[0].outcomes) for days in (1, 90, 100)] == [1, 2, 3]


def test_time_changes_need_a_right_result_and_more_than_noise(url, night, cli):
    noisy = timing(130)
    noisy.fused.interval_us = (90, 170)
    last = [timing(130), timing(104), timing(10, valid=False), noisy]
    for day, timings in enumerate([[timing(100)] * 4, last]):
        night(day, [record(n, timing=each) for n, each in enumerate(timings)])
    output = cli("history")
    assert "Time changed: 1 of 4" in output and "100.0 us -> 130.0 us (+30%)" in output


def test_steps_in_time_and_margin_are_dated(url, night, cli):
    for day in range(8):
        margin = Margin(worst_units=1.0 if day < 6 else 2.5)
        moving = record(1, timing=timing(100 if day < 3 else 130), margin=margin)
        night(day, [moving, record(2, timing=timing(100 + day % 3), margin=Margin())], cann=f"8.{day // 3}")
    stepped = cli("history").split("Stepped: ")[1]
    assert stepped.startswith("1 of 2 cases")
    assert "time 100.0 us -> 130.0 us (+30%) in run night3, for 5 run(s); cann 8.0 -> 8.1" in stepped
    assert "error margin 1.00 -> 2.50 units in run night6, for 2 run(s); cann 8.1 -> 8.2" in stepped


def test_asking_creates_no_database(tmp_path, cli):
    assert "holds no run" in cli("history", status=2)
    assert not list(tmp_path.iterdir())
