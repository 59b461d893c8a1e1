"""Waivers and flaky results, in the record and in everything that reads it."""

from datetime import date, timedelta
from xml.etree import ElementTree

import pytest

from mc2_harness.errors import InputError
from mc2_harness.op_interface.loading import CANN_DEFECTS
from mc2_harness.results.exit_status import is_red
from mc2_harness.results.record import Seconds, Status, SuitePart, Waiver, Waivers
from mc2_harness.results.store import load_run
from mc2_harness.results.timing import Change
from mc2_harness.results.waiver_file import read_waivers
from mc2_harness.results.waivers import outdated_in_run
from tests.results.samples import OP, record, stored_run, timing, writer
from tests.tool import call

TODAY = date.today()
REASON = "bug <b>17</b>"
TABLE = f'[[waiver]]\nop = "{OP}"\ncase = "case_*"\nreason = "{REASON}"\n'


def waivers(*tables):
    defaults = {"op": OP, "case": "case_*", "reason": REASON}
    return Waivers(tables=[Waiver(**defaults | table) for table in tables or [{}]], day=TODAY)


def failure(number=1, fault="bias", status=Status.FAIL, **fields):
    return record(number, status, fault=fault, seconds=Seconds(total=1), **fields)


def slower(verdict="slower"):
    return record(timing=timing(change=Change(verdict=verdict, ratio=1.5)))


ATTEMPTS = {
    "wrong": lambda: [failure()],
    "brackets": lambda: [failure(case_name="a[1]")],
    "crash": lambda: [failure(fault=None, status=Status.CRASH)],
    "flake": lambda: [failure(), record()],
    "skipped_retry": lambda: [failure(), record(status=Status.SKIP)],
    "two_faults": lambda: [failure(fault="stale"), failure()],
    "bad_row": lambda: [record(status=Status.ERROR)],
    "slower": lambda: [slower()],
}


@pytest.mark.parametrize(
    ("attempts", "tables", "is_waived"),
    [
        ("wrong", [{}], True),
        (
            "wrong",
            [{"fault": "bias", "status": "FAIL", "chip": "910B", "scene": "npu", "until": TODAY}],
            True,
        ),
        ("wrong", [{"op": "aclnnMatmulAllReduceV2"}], False),
        ("wrong", [{"case": "case"}], False),
        ("wrong", [{"fault": "scale"}], False),
        ("wrong", [{"status": "CRASH"}], False),
        ("wrong", [{"status": "FLAKY"}], False),
        ("wrong", [{"chip": "910D"}], False),
        ("wrong", [{"scene": "graph"}], False),
        ("wrong", [{"until": TODAY - timedelta(days=1)}], False),
        ("brackets", [{"case": "a[1]"}], True),
        ("crash", [{}], True),
        ("crash", [{"fault": "bias"}], False),
        ("flake", [{"case": "other"}], False),
        ("flake", [{}], True),
        ("flake", [{"status": "FLAKY", "fault": "bias"}], True),
        ("flake", [{"status": "FLAKY", "fault": "scale"}], False),
        ("skipped_retry", [{"case": "other"}], False),
        ("two_faults", [{"fault": "bias"}], False),
        ("two_faults", [{"fault": "bias"}, {"fault": "stale"}], True),
        ("bad_row", [{}], False),
        ("bad_row", [{"status": "ERROR"}], True),
        ("slower", [{}], False),
        ("slower", [{"status": "SLOWER"}], True),
    ],
)
def test_a_waiver_covers_only_what_it_names(tmp_path, attempts, tables, is_waived):
    [result] = stored_run(tmp_path, ATTEMPTS[attempts](), chip="910B", waivers=waivers(*tables)).records
    assert (result.waiver, is_red(result)) == ((REASON, False) if is_waived else (None, True))


@pytest.mark.parametrize(
    ("op", "name", "fault", "chips"),
    [
        ("aclnnGroupedMatMulAllReduce", "gmmar_split_3", "storage-offset", ["910B"]),
        ("aclnnGroupedMatMulAllReduce", "gmmar_split_3", "bias", []),
        ("aclnnMatmulReduceScatterV2", "mrsv2_int8_fp16_int64_bias_transposed_m16", "bias", ["910B", "910C"]),
        ("aclnnMatmulReduceScatterV2", "mrsv2_int8_fp16_fp32_bias_pertoken_m16", "bias", []),
        ("EngramFetch", "ef_beyond", "unwritten", ["910D"]),
        ("EngramFetch", "ef_uniform", "unwritten", []),
    ],
)
def test_a_defect_of_cann_is_waived_only_on_its_chips(tmp_path, op, name, fault, chips):
    for chip in ("910B", "910C", "910D", None):
        failed = [failure(fault=fault, op=op, case_name=name)]
        run = stored_run(tmp_path / str(chip), failed, chip=chip, waivers=read_waivers(CANN_DEFECTS))
        assert is_red(run.records[0]) is (chip not in chips)


def test_a_missing_result_is_never_waived(tmp_path, capsys):
    with writer(tmp_path, waivers=waivers({"status": "ERROR"})) as run:
        run.write_plan([record()])
        run.finish(0)
    status, output = call(capsys, "report", tmp_path, "--gate", "all", "--out", tmp_path)
    assert status == 1 and "waived" not in output


@pytest.mark.parametrize(
    ("results", "table", "fields", "complaint"),
    [
        (lambda: [record()], {}, {}, "pass: remove it"),
        (lambda: [record(), failure(2)], {}, {}, None),
        (lambda: [record(status=Status.SKIP)], {}, {}, None),
        (lambda: [record()], {"case": "other"}, {}, None),
        (lambda: [record()], {"may_pass": True}, {}, None),
        (lambda: [record()], {"may_pass": True, "until": date(2020, 1, 1)}, {}, "expired"),
        (lambda: [record()], {"status": "FLAKY"}, {}, None),
        (lambda: [record()], {"status": "SLOWER"}, {}, None),
        (lambda: [slower("unchanged")], {"status": "SLOWER"}, {}, "pass: remove it"),
        (lambda: [record()], {}, {"shard": (0, 2)}, None),
        (lambda: [record()], {}, {"rerun_of": "earlier"}, None),
        (
            lambda: [record()],
            {},
            {"suite": SuitePart(digest="a", group=0, groups=1, sweep=1, sweeps=2)},
            None,
        ),
        (lambda: [record()], {"status": "FLAKY", "until": date(2020, 1, 1)}, {"shard": (0, 2)}, "expired"),
    ],
)
def test_outdated_waivers(tmp_path, results, table, fields, complaint):
    run = stored_run(tmp_path, results(), waivers=waivers(table), **fields)
    assert [complaint in line for line in outdated_in_run(run.all_cases, run.info)] == [True] * bool(
        complaint
    )


def report(capsys, tmp_path, *words):
    """The gate's status, the output, each case's JUnit verdict, and the page."""
    xml, page = tmp_path / "report.xml", tmp_path / "report.html"
    status, output = call(capsys, "report", "--gate", "all", *words, "--junit", xml, "--html", page)
    cases = ElementTree.parse(xml).iter("testcase")
    verdicts = {case.get("name"): [(each.tag, each.get("type")) for each in case] for case in cases}
    return status, output, verdicts, page.read_text()


def test_a_report_takes_waivers_that_the_run_did_not_have(tmp_path, capsys):
    run = stored_run(tmp_path, [failure(), record(2)])
    assert report(capsys, tmp_path, run.folder)[0] == 1
    (tmp_path / "w.toml").write_text(TABLE + TABLE.replace("case_*", "typo"))
    status, output, verdicts, page = report(capsys, tmp_path, run.folder, "--waivers", tmp_path / "w.toml")
    assert (status, verdicts) == (0, {"case_1": [("skipped", "waived")], "case_2": []})
    assert "1 FAIL" in output and f"case_1  (npu on npu)  {REASON}" in output and "matches no case" in output
    assert "1 passed, 1 waived" in page and "bug \\u003cb\\u003e17" in page and REASON not in page


def test_waivers_do_not_hide_why_else_a_run_was_red(tmp_path, capsys):
    results = [failure(), record(2, Status.SKIP)]
    run = stored_run(tmp_path, results, command=["mc2-test", "--fail-on-skip"])
    (tmp_path / "w.toml").write_text(TABLE)
    status, output, *_ = report(capsys, tmp_path, run.folder, "--waivers", tmp_path / "w.toml")
    assert status == 1 and "cases were skipped" in output


@pytest.mark.parametrize("is_needed", [True, False])
def test_a_report_judges_a_waiver_over_all_shards(tmp_path, capsys, is_needed):
    shards = [
        stored_run(tmp_path, [result], shard=(index, 2), waivers=waivers()).folder
        for index, result in enumerate([record(), failure(2) if is_needed else record(2)])
    ]
    status, output, verdicts, page = report(capsys, tmp_path, *shards)
    is_named = "remove it" in output, "remove it" in page, any("remove it" in name for name in verdicts)
    assert (status, *is_named) == (not is_needed,) * 4


def test_another_fault_than_the_waived_one_is_new(tmp_path, capsys):
    before, after = (
        stored_run(tmp_path, [failure(fault=fault)], waivers=waivers({"fault": "bias"})).folder
        for fault in ("bias", "stale")
    )
    assert report(capsys, tmp_path, after, "--baseline", before, "--gate", "new")[0] == 1


def test_a_flake_is_red_and_named_everywhere(tmp_path, capsys):
    run = stored_run(tmp_path, [failure(), record(), record(2)])
    status, output, verdicts, page = report(capsys, tmp_path, run.folder)
    assert (run.info.exit_status, status, verdicts["case_1"]) == (1, 1, [("failure", "flaky")])
    assert "gate: FLAKY" in output and "Red: 1 flaky case" in page
    assert call(capsys, "upload", run.folder, "--out", tmp_path)[0] == 0
    history = call(capsys, "history", "--out", tmp_path)[1]
    assert "Flaky: 1 of 2" in history and f"last in run {run.info.id}" in history


@pytest.mark.parametrize(
    ("label", "fingerprint", "status"), [("a", "row1", 1), ("b", "row1", 0), ("a", "edited", 0)]
)
def test_a_later_pass_of_the_same_case_and_build_is_a_flake(tmp_path, capsys, label, fingerprint, status):
    first = stored_run(tmp_path, [failure()], versions={"label": "a"})
    second = stored_run(tmp_path, [record(fingerprint=fingerprint)], versions={"label": label})
    assert report(capsys, tmp_path, first.folder, second.folder)[0] == status


@pytest.mark.parametrize("first", [failure(fingerprint="old"), record(status=Status.ERROR)])
def test_a_pass_after_an_edit_or_a_rejection_is_no_flake(tmp_path, first):
    assert not is_red(stored_run(tmp_path, [first, record()]).records[0])


def test_a_resumed_run_has_only_its_latest_waivers(tmp_path):
    stored_run(tmp_path, [failure()], waivers=waivers())
    with writer(tmp_path, resume=True) as run:
        run.update(waivers=None)
    assert is_red(load_run(tmp_path).records[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + 'fualt = "bias"', "waiver 1: unknown key 'fualt'. Did you mean fault"),
        (TABLE + TABLE + 'fault = "bais"', "waiver 2, fault: Input should be"),
        (TABLE + 'status = "PASS"', "status: Input should be"),
        (TABLE + 'chip = "A100"', "expected one of 910B"),
        (TABLE + 'until = "soon"', "until: Input should be a valid date"),
        (TABLE.replace(REASON, " "), "reason: String should have"),
        (TABLE.replace('case = "case_*"', ""), "case: Field required"),
        (TABLE.replace("[[waiver]]", "[waiver]"), r"expected only \[\[waiver\]\] tables"),
        (TABLE.replace("waiver", "waivers"), "found 'waivers'"),
        ("op = ", "is not TOML"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "w.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_waivers(tmp_path / "w.toml")
