"""A night of several groups is green only if every planned case has a pass from that night and build."""

import shutil
import tempfile
from datetime import timedelta
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mc2_harness.results.loaded_code import LoadedFile, note_loaded
from mc2_harness.results.record import Status, SuitePart, now
from mc2_harness.results.report.merge import merge
from mc2_harness.results.store import load_run
from tests.results.samples import record, stored_run, writer
from tests.tool import call

# Group 0 runs one shard and a whole workbook. Groups 1 and 2 run the other shards.
PARTS = [(0, 1, 2, (0, 3)), (0, 2, 2, None), (1, 1, 1, (1, 3)), (2, 1, 1, (2, 3))]
CASES = 3
# Each case of a part costs one step, and so do its plan and its end.
STEPS = CASES + 2
FILES = ("results.jsonl", "plan.jsonl", "run.json")


def run_part(night, part, failing=(), steps=STEPS, days_ago=0, cases="rows", label="tonight", code="new"):
    group, sweep, sweeps, shard = PARTS[part]
    started = now() - timedelta(days=days_ago)
    fields = {
        "suite": SuitePart(digest="suite", group=group, groups=3, sweep=sweep, sweeps=sweeps),
        "shard": shard,
        "all_shards": cases if shard else "whole",
        "versions": {"label": label},
    }
    numbers = range(part * CASES, (part + 1) * CASES)
    records = [record(each, Status.FAIL if each in failing else Status.PASS) for each in numbers]
    with writer(night / f"server{group}", started=started, **fields) as run:
        note_loaded(run.folder, LoadedFile(f"/server{group}/helper.py", code, True))
        if steps:
            run.write_plan(records)
        for each in records[: max(steps - 1, 0)]:
            run.append(each)
        if steps == STEPS:
            run.update(finished=started, exit_status=int(not set(failing).isdisjoint(numbers)))
    return run.folder


def is_green(capsys, night, *more):
    """By the gate and by JUnit, which must agree."""
    junit = night / "junit.xml"
    status, _ = call(capsys, "report", *night.glob("server*"), *more, "--gate", "all", "--junit", junit)
    root = ElementTree.parse(junit).getroot()
    assert (status == 0) == (root.get("failures") == root.get("errors") == "0")
    return status == 0


DAMAGE = st.one_of(
    st.tuples(st.sampled_from(["never ran", "server lost", "deleted", "duplicated", "yesterday's run"])),
    st.tuples(st.just("killed"), st.integers(0, STEPS - 1)),
    st.tuples(st.just("cut"), st.sampled_from(FILES), st.floats(0, 0.95)),
    st.tuples(st.sampled_from(["lost", "swapped"]), st.sampled_from(FILES)),
    st.tuples(st.just("other"), st.sampled_from(["cases", "label", "code"])),
)


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    failing=st.sets(st.integers(0, len(PARTS) * CASES - 1), max_size=1),
    damage=st.dictionaries(st.sampled_from([0, 2, 3]), DAMAGE, max_size=2),
    last_label=st.sampled_from(["tonight", "yesterday"]),
)
@pytest.mark.slow
def test_a_damaged_night_is_never_green(capsys, failing, damage, last_label):
    with tempfile.TemporaryDirectory() as name:
        night, copies = Path(name), []
        yesterday = [run_part(night, part, days_ago=1, label=last_label) for part in range(len(PARTS))]
        for part in range(len(PARTS)):
            kind, *how = damage.get(part, ["none"])
            if kind in ("never ran", "yesterday's run"):
                continue
            options = {"killed": {"steps": how and how[0]}, "other": dict.fromkeys(how, f"other{part}")}
            folder = run_part(night, part, failing, **options.get(kind, {}))
            if kind == "server lost":
                shutil.rmtree(folder.parents[1])
            elif kind == "deleted":
                shutil.rmtree(folder)
            elif kind == "duplicated":
                copies.append(shutil.copytree(folder, night / f"copy{part}"))
            elif kind == "cut":
                content = (folder / how[0]).read_bytes()
                (folder / how[0]).write_bytes(content[: int(len(content) * how[1])])
            elif kind == "lost":
                (folder / how[0]).unlink()
            elif kind == "swapped":
                shutil.copy(yesterday[part if how[0] != "plan.jsonl" else 1] / how[0], folder)
        is_whole = all(kind == "duplicated" for kind, *_ in damage.values())
        assert is_green(capsys, night, *copies) == (is_whole and not failing)


def test_what_is_missing_is_named(tmp_path, capsys):
    run_part(tmp_path, 0, steps=2)
    run_part(tmp_path, 2, cases="edited")
    output = call(capsys, "report", *tmp_path.glob("server*"), "--out", tmp_path)[1]
    assert "Missing group 2 of the suite" in output and "Missing sweep 2 of 2 in group 0" in output
    assert "given different cases" in output and "no result for 2 planned case(s): case_1, case_2." in output


def test_a_cut_record_is_red_in_the_database(tmp_path, capsys):
    stored_run(tmp_path, [record(1), record(2)], versions={"label": "good"})
    call(capsys, "upload", "--out", tmp_path)
    results = stored_run(tmp_path, [record(1), record(2)], versions={"label": "bad"}).folder / "results.jsonl"
    results.write_text(results.read_text().splitlines(True)[0])
    assert "no result for 1 planned case(s): case_2" in call(capsys, "upload", "--out", tmp_path)[1]
    with writer(tmp_path) as refused:
        call(capsys, "upload", "--out", tmp_path)
    history = call(capsys, "history", "--out", tmp_path)[1]
    assert "Failing: 1 of 2" in history and "no result since run" in history and "(label bad)" in history
    assert f"Did not start: 1 run(s), so the results above may be old: {refused.info.id}" in history


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ("PASS FAIL", "PASS FAIL", 0),
        ("FAIL PASS", "PASS FAIL", 1),
        ("PASS", "PASS CRASH", 1),
        ("PASS missing", "PASS FAIL", 1),
        ("PASS FAIL", "PASS missing", 1),
    ],
)
def test_the_gate_for_new_failures(tmp_path, capsys, before, after, status):
    def night(words):
        # Both rows have one name, as in a workbook that was edited carelessly.
        planned = [record(number, case_name="twin") for number in range(len(words.split()))]
        with writer(tmp_path) as run:
            run.write_plan(planned)
            for each, word in zip(planned, words.split(), strict=True):
                if word != "missing":
                    run.append(each.model_copy(update={"status": Status(word)}))
            run.finish(int(len(load_run(run.folder).records) == 2))
        return run.folder

    baseline, words = night(before), ("report", night(after), "--out", tmp_path, "--gate", "new")
    assert call(capsys, *words, "--baseline", baseline)[0] == status
    assert call(capsys, *words) == (2, "error: --gate new needs --baseline\n")


def test_a_command_that_did_not_start_is_a_gap_until_it_is_run_again(tmp_path):
    with writer(tmp_path) as refused:
        runs = [load_run(refused.folder), stored_run(tmp_path, [record(1)], identity="another command")]
    assert merge(runs).gaps and not merge([*runs, stored_run(tmp_path, [record(2)])]).gaps
