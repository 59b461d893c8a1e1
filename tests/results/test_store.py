import json
import math
import os
import shutil
from pathlib import Path

import pytest

from mc2_harness.errors import InputError
from mc2_harness.results.exit_status import exit_status
from mc2_harness.results.loaded_code import read_loaded
from mc2_harness.results.record import Element, PlannedCase, Status, WrongOutput, row_key
from mc2_harness.results.store import StoredCases, load_run
from tests.results.processes import child, holding
from tests.results.samples import record, stored_run, writer

FORMAT_1, FORMAT_2, FORMAT_3 = (Path(__file__).parent / f"format_{version}" for version in (1, 2, 3))
BOOK = record().workbook


def test_a_run_is_found_by_every_name(tmp_path):
    older = stored_run(tmp_path, [record(1)])
    newer = stored_run(tmp_path, [record(2)])
    for name in (older.folder, older.folder / "run.json", older.info.id):
        assert load_run(name, tmp_path) == older
    for name in ("latest", tmp_path, tmp_path / "runs", tmp_path / "runs/latest"):
        assert load_run(name, tmp_path) == newer
    assert (tmp_path / "runs/latest").readlink() == Path(newer.info.id)
    (tmp_path / "runs/latest").unlink()
    assert load_run(tmp_path) == newer


@pytest.mark.parametrize("name", ["latest", "20260101-000000-abcdef", "x" * 300])
def test_a_missing_run_is_named(tmp_path, name):
    with pytest.raises(InputError, match=f"no run '{name}'"):
        load_run(name, tmp_path)


def test_format_1_stays_readable():
    run = load_run(FORMAT_1)
    assert (run.info.chip, run.info.shard, run.info.exit_status) == ("910B", (0, 2), 1)
    assert [(r.case_number, r.attempt, r.status) for r in run.records] == [(1, 2, "PASS"), (2, 1, "FAIL")]
    assert run.records[0].timing.speed_up == 1.5
    assert run.records[1].wrong_outputs[0].worst[0].actual == math.inf


def test_format_2_stays_readable():
    run = load_run(FORMAT_2)
    assert [(r.case_name, r.status) for r in run.all_cases] == [
        ("case_1", "PASS"),
        ("case_2", "FAIL"),
        ("case_3", "ERROR"),
    ]
    assert (str(run.info.suite), run.info.versions["label"]) == ("0f1e2d3c4b5a6978:0/2:1/1", "abc123")
    assert read_loaded(FORMAT_2) == [("/build/kernels.py", "0123456789abcdef", True)]


def test_format_3_stays_readable():
    run = load_run(FORMAT_3)
    assert [(each.form.sizes["m"], each.form.dtypes) for each in run.all_cases] == [
        (64, ["fp16"]),
        (128, ["fp16"]),
    ]
    assert run.info.working_folder == "/data/night" and not run.has_lost_plan
    timing = run.records[0].timing
    assert (timing.slow_rank, timing.slow_in, timing.change.baseline.fused_us.value) == (1, "fused", 100)
    stored = json.loads((FORMAT_3 / "results.jsonl").read_text().splitlines()[0])["timing"]
    assert (stored["limit_us"], stored["limit_share"], stored["bound_by"]) == (90, 0.9, "compute")


def test_an_earlier_format_gains_the_limit_and_has_no_shape():
    first = load_run(FORMAT_1).records[0]
    assert first.timing.limit_us == max(first.timing.compute_us, first.timing.communication_us)
    assert (first.form.sizes, first.form.inputs) == ({}, [])


def test_a_resumed_run_of_format_2_keeps_its_results_and_becomes_format_3(tmp_path):
    before = load_run(FORMAT_2)
    shutil.copytree(FORMAT_2, tmp_path / "runs" / before.info.id)
    with writer(tmp_path, resume=True, identity=before.info.identity) as run:
        run.append(record(3))
    after = load_run(tmp_path)
    assert (after.info.format_version, after.records[:2], after.missing) == (3, before.records, [])


def test_an_older_run_does_not_take_the_place_of_a_deleted_one(tmp_path):
    stored_run(tmp_path, [record(1)])
    shutil.rmtree(stored_run(tmp_path, [record(1, Status.FAIL)]).folder)
    with pytest.raises(InputError, match="is gone"):
        load_run(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("run.json", '{"format_version": 4}', "has format 4.*upgrade"),
        ("run.json", '{"format_version": 1}', "damaged"),
        ("run.json", "[", "damaged"),
        ("results.jsonl", '{"op": \n', "line 1 is damaged"),
    ],
)
def test_an_unreadable_run_names_the_cause(tmp_path, file, content, message):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(content)
    with pytest.raises(InputError, match=message):
        load_run(tmp_path)


def test_nan_is_stored_as_legal_json(tmp_path):
    worst = [Element(index=[0], expected=1, actual=math.nan)]
    wrong = WrongOutput(rank=0, output="y", shape=[1], wrong_elements=1, worst=worst)
    run = stored_run(tmp_path, [record(1, Status.FAIL, wrong_outputs=[wrong])])
    json.loads((run.folder / "results.jsonl").read_text(), parse_constant=pytest.fail)
    assert math.isnan(run.records[0].wrong_outputs[0].worst[0].actual)


def test_file_names_that_are_not_utf8_stay_distinct(tmp_path):
    books = [os.fsdecode(name.encode("gbk")) for name in ("用例.xlsx", "测试.xlsx")]
    run = stored_run(tmp_path, [record(1, workbook=book) for book in books], command=books)
    assert len(run.records) == 2
    with writer(tmp_path, resume=True) as resumed:
        assert not resumed.is_pending(books[0], "Sheet1", 1, "row1", 2, failed_too=False)


def test_resume_knows_what_is_left_and_the_last_attempt_counts(tmp_path):
    first = stored_run(tmp_path, [record(1), record(2, Status.FAIL), record(3, Status.SKIP)])
    stored_run(tmp_path, [], identity="another command")
    with writer(tmp_path, resume=True) as run:

        def pending(failed_too):
            return [n for n in (1, 2, 3, 4) if run.is_pending(BOOK, "Sheet1", n, f"row{n}", 2, failed_too)]

        assert run.resumed and run.folder == first.folder
        assert load_run(tmp_path).info == first.info.model_copy(
            update={"finished": None, "exit_status": None}
        )
        assert (pending(False), pending(True)) == ([4], [2, 3, 4])
        assert run.is_pending(BOOK, "Sheet1", 1, "edited", 2, failed_too=False)
        assert run.is_pending(BOOK, "Sheet1", 1, "row1", 4, failed_too=False)
        run.append(record(2))
        assert dict(run.counts) == {Status.PASS: 2, Status.SKIP: 1}
    assert [(r.attempt, r.status) for r in load_run(tmp_path).records] == [
        (1, "PASS"),
        (2, "PASS"),
        (1, "SKIP"),
    ]


def test_a_run_in_progress_is_not_resumed(tmp_path):
    with holding(lambda: writer(tmp_path)), pytest.raises(InputError, match="is still running"):
        writer(tmp_path, resume=True)


def test_a_worker_that_outlives_its_launcher_does_not_hold_the_run(tmp_path):
    alive, release = os.pipe()

    def launcher():
        with writer(tmp_path):
            if os.fork() == 0:
                os.close(release)
                os.read(alive, 1)
            os._exit(0)

    child(launcher).join()
    with writer(tmp_path, resume=True) as run:
        os.close(release)
        assert run.resumed


@pytest.mark.parametrize(
    ("statuses", "lenient", "strict"),
    [
        ("PASS", 0, 0),
        ("PASS SKIP", 0, 1),
        *((f"PASS {bad}", 1, 1) for bad in ("FAIL", "ERROR", "TIMEOUT", "CRASH")),
        ("SKIP", 2, 2),
        ("", 2, 2),
    ],
)
def test_exit_status(statuses, lenient, strict):
    records = [record(1, Status(each)) for each in statuses.split()]
    assert (exit_status(records, False), exit_status(records, True)) == (lenient, strict)


def test_cases_read_one_at_a_time_are_the_last_attempts_and_the_missing(tmp_path):
    with writer(tmp_path) as run:
        run.write_plan(PlannedCase(**dict(record(number))) for number in (1, 2, 3))
        for each in (record(1, Status.FAIL), record(2), record(9), record(1)):
            run.append(each)
    cases = StoredCases(run.folder)
    found = [(each.case_number, each.status, each.attempt) for each in cases]
    assert found == [(2, Status.PASS, 1), (1, Status.PASS, 2), (3, Status.ERROR, 0)]
    assert sorted(cases, key=row_key) == load_run(run.folder).all_cases
