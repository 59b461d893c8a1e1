import pytest

from mc2_harness.cli.main import main
from mc2_harness.results.record import Status
from mc2_harness.results.report.merge import merge
from mc2_harness.results.timing import Change
from tests.results.samples import record, stored_run, timing, writer

PASS, FAIL, CRASH, SKIP = Status.PASS, Status.FAIL, Status.CRASH, Status.SKIP


def news(merged):
    return {entry.record.case_name: entry.news for entry in merged.entries if entry.news}


def test_the_news_are_exactly_what_changed(tmp_path):
    nights = [
        (PASS, PASS),
        (PASS, FAIL),
        (FAIL, CRASH),
        (FAIL, PASS),
        (PASS, SKIP),
        (SKIP, SKIP),
        (SKIP, FAIL),
        (CRASH, CRASH),
    ]
    before = stored_run(tmp_path, [record(n, status) for n, (status, _) in enumerate(nights)])
    # A row was inserted at the top, so every number moved.
    moved = [record(n + 1, status, case_name=f"case_{n}") for n, (_, status) in enumerate(nights)]
    merged = merge([stored_run(tmp_path, [record(0, FAIL, case_name="added"), *moved])], [before])
    assert news(merged) == {
        "added": "new failure",
        "case_1": "new failure",
        "case_2": "new failure",
        "case_3": "fixed",
        "case_4": "newly skipped",
        "case_6": "new failure",
    }
    assert merged.warnings == []


def test_namesakes_in_two_workbooks_keep_their_own_history(tmp_path):
    before = stored_run(tmp_path, [record(1, FAIL, workbook="a.xlsx"), record(1, PASS, workbook="b.xlsx")])
    after = stored_run(tmp_path, [record(1, FAIL, workbook="a.xlsx"), record(1, FAIL, workbook="b.xlsx")])
    assert [entry.news for entry in merge([after], [before]).entries] == [None, "new failure"]


def test_a_cpu_pass_neither_hides_nor_fixes_an_npu_failure(tmp_path):
    on_npu = stored_run(tmp_path, [record(1, FAIL)], chip="910B")
    on_cpu = stored_run(tmp_path, [record(1, device="cpu")], device="cpu")
    assert [(e.target, e.failed) for e in merge([on_npu, on_cpu]).entries] == [
        ("npu 910B", True),
        ("cpu", False),
    ]
    merged = merge([on_cpu], [on_npu])
    assert news(merged) == {}
    assert merged.warnings == [
        "The baseline has no results on cpu, so those cases are not compared.",
        "1 case(s) of the baseline have no result here: aclnnMatmulAllReduce case_1.",
    ]


def test_regressions_come_from_the_baseline_or_else_from_the_run(tmp_path):
    before = stored_run(tmp_path, [record(n, timing=timing(100)) for n in (1, 2)])
    judged = timing(100, change=Change(verdict="slower", ratio=2))
    after = stored_run(tmp_path, [record(1, timing=timing(130)), record(2, timing=judged)])
    assert news(merge([after], [before])) == {"case_1": "regression"}
    assert news(merge([after])) == {"case_2": "regression"}


def test_a_shard_of_one_workbook_does_not_stand_in_for_anothers(tmp_path):
    def shard(book, index):
        return stored_run(
            tmp_path,
            [record(index, workbook=book)],
            shard=(index, 2),
            command=["mc2-test", "--xlsx", f"/server{index}/{book}"],
        )

    runs = [shard("a.xlsx", 0), shard("a.xlsx", 1), shard("b.xlsx", 0)]
    assert merge(runs).warnings == ["Missing shard 1/2 of b.xlsx scene npu on npu."]


def test_the_newer_run_counts_and_an_unfinished_one_is_noted(tmp_path):
    older = stored_run(tmp_path, [record(1)])
    newer = stored_run(tmp_path, [record(1, FAIL)])
    newer.info.finished = None
    merged = merge([newer, older, newer])
    assert [entry.record.status for entry in merged.entries] == [FAIL]
    assert "has not finished" in merged.warnings[0] and "1 result(s) are left out" in merged.warnings[1]


def test_the_command_reports_the_latest_run(tmp_path, capsys):
    before = stored_run(tmp_path, [record(1)])
    stored_run(tmp_path, [record(1, FAIL)], shard=(0, 2))
    assert main(["report", "--out", str(tmp_path), "--baseline", before.info.id]) == 0
    printed = capsys.readouterr()
    assert "npu: 1 FAIL; new failure: 1" in printed.out
    assert "Missing shard 1/2" in printed.err
    assert "Missing shard 1/2" in (tmp_path / "report.html").read_text()


def test_shards_share_one_junit_file(tmp_path):
    shards = [str(stored_run(tmp_path, [record(n)], shard=(n, 2)).folder) for n in (0, 1)]
    assert main(["report", *shards, "--out", str(tmp_path), "--junit", str(tmp_path / "junit.xml")]) == 0
    assert (tmp_path / "junit.xml").read_text().count("<testcase ") == 2
    assert not (tmp_path / "report.html").exists()


def test_a_run_with_no_result_yet_has_a_page(tmp_path):
    with writer(tmp_path):
        assert main(["report", "--out", str(tmp_path)]) == 0
    assert "no case has a result" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"), [(["nope"], "no run 'nope'"), (["--html", "."], "Is a directory")]
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    stored_run(tmp_path, [record(1)])
    assert main(["report", *flags]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_run_is_not_its_own_baseline(tmp_path, capsys):
    stored_run(tmp_path, [record(1, FAIL)])
    assert main(["report", "--baseline", "latest", "--out", str(tmp_path)]) == 2
    assert "cannot be its own baseline" in capsys.readouterr().err


def test_a_plain_pass_does_not_hide_a_failure_under_stress(tmp_path):
    def night(stressed):
        return [
            stored_run(tmp_path, [record(1, stressed)], command=["mc2-test", "--stress", "8"]),
            stored_run(tmp_path, [record(1)]),
        ]

    first, second, third = night(PASS), night(FAIL), night(FAIL)
    found = [(entry.checks, entry.failed, entry.news) for entry in merge(second, first).entries]
    assert found == [("--stress 8", True, "new failure"), ("", False, None)]
    assert news(merge(third, second)) == {}


def test_a_baseline_without_the_case_does_not_clear_its_regression(tmp_path):
    before = stored_run(tmp_path, [record(2, timing=timing())])
    after = stored_run(tmp_path, [record(1, timing=timing(change=Change(verdict="slower", ratio=2)))])
    assert news(merge([after], [before])) == {"case_1": "regression"}


def test_the_two_timing_scenes_are_compared(tmp_path):
    before = stored_run(tmp_path, [record(1, timing=timing(100), scene="performance")])
    after = stored_run(tmp_path, [record(1, timing=timing(130), scene="one_hccl")])
    assert news(merge([after], [before])) == {"case_1": "regression"}


@pytest.mark.parametrize(("shard", "green"), [(None, True), ((0, 2), False)])
def test_the_page_is_not_green_while_results_are_missing(tmp_path, shard, green):
    stored_run(tmp_path, [record(1)], shard=shard)
    assert main(["report", "--out", str(tmp_path)]) == 0
    assert ('id="headline" class="good"' in (tmp_path / "report.html").read_text()) == green


@pytest.mark.parametrize("time", ["nan", "inf", "0"])
def test_a_time_that_is_no_time_is_stored_but_never_judged(tmp_path, time):
    before = stored_run(tmp_path, [record(1, timing=timing())])
    after = stored_run(tmp_path, [record(1, timing=timing(cascade_us=float(time)))])
    assert repr(after.records[0].timing.cascade.median_us) == repr(float(time))
    assert merge([after], [before]).entries[0].change.verdict == "not compared"
    assert main(["report", "--out", str(tmp_path)]) == main(["upload", "--out", str(tmp_path)]) == 0
