import json
import re
import shlex
import shutil

import pytest

from mc2_harness.cases.writer import write_workbook
from mc2_harness.engine.books import read_books
from mc2_harness.engine.planned import parse
from mc2_harness.engine.shards import estimated_cost, shard_of
from mc2_harness.op_interface.points import example_cells
from mc2_harness.op_interface.space import Example
from mc2_harness.results.report.merge import merge
from mc2_harness.results.store import load_run
from tests.tool import ROOT, call, launch
from tests.tools.subjects import ALL_REDUCE, OPERATORS

SUITE = """
[[910B.sweeps]]
workbooks = ["books"]
flags = ["--world_size", "2"]

[910B.pieces]
aclnnMatmulAllReduce = 2
"""


def read_cases(paths, sheet):
    books = read_books(paths, [sheet] if sheet else [], [], OPERATORS.may_have).values()
    return [parse(OPERATORS[case.op], case) for [each] in books for case in each.cases]


def names(cases):
    return sorted((case.given.op, case.given.name) for case in cases)


@pytest.fixture
def suite(tmp_path):
    cases = [
        example_cells(ALL_REDUCE, Example(f"b{batch}_m{m}", {"m": m, "k": 32, "n": 16, "batch": batch}))
        for batch in (2, 3)
        for m in (4, 5, 6)
    ]
    write_workbook(tmp_path / "books/aclnnMatmulAllReduce.xlsx", {"Sheet1": cases}, ALL_REDUCE)
    (tmp_path / "suite.toml").write_text(SUITE)
    return tmp_path / "suite.toml"


@pytest.mark.parametrize("sheet", ["Sheet1", "models"])
@pytest.mark.slow
def test_shards_hold_every_case_once_at_about_equal_cost(sheet):
    cases = read_cases([ROOT / "excel"], sheet)
    shards = [shard_of(cases, index, 4) for index in range(4)]
    assert names(case for shard in shards for case in shard) == names(cases)
    costs = [sum(map(estimated_cost, shard)) for shard in shards]
    assert max(costs) <= 1.1 * min(costs)


def test_shards_do_not_depend_on_paths_or_their_order(tmp_path):
    books = [ROOT / "excel/aclnnMatmulAllReduce.xlsx", ROOT / "excel/aclnnAllGatherMatmul.xlsx"]
    copies = [tmp_path / book.name for book in reversed(books)]
    for book in books:
        shutil.copy(book, tmp_path)
    here, there = (read_cases(paths, None) for paths in (books, copies))
    assert names(shard_of(here, 1, 3)) == names(shard_of(there, 1, 3))


@pytest.mark.slow
def test_four_groups_of_the_shipped_suite_cost_about_the_same(capsys):
    status, output = call(capsys, "plan", ROOT / "suites/nightly.toml", "--groups", 4, "--json")
    plans = json.loads(output)
    assert status == 0 and list(plans) == ["910B", "910C", "910D"]
    for chip, groups in plans.items():
        shares = [group["cost_share"] for group in groups]
        assert max(shares) <= 1.1 * min(shares), (chip, shares)
        found = {task.partition(",")[0] for group in groups for task in group["tasks"]}
        assert found == {name for name, op in OPERATORS.items() if chip in op.chips}


def test_tasks_are_sorted_as_text_and_dealt_in_turn(suite, capsys):
    for name in ("aclnnMatmulAllReduce", "aclnnAllGatherMatmul", "aclnnMatmulReduceScatter"):
        shutil.copy(ROOT / f"excel/{name}.xlsx", suite.parent / "books")
    suite.write_text(SUITE.replace("= 2\n", "= 11\n"))
    [first, _] = json.loads(call(capsys, "plan", suite, "--groups", 2, "--json")[1])["910B"]
    pieces = [f"aclnnMatmulAllReduce,11-{index}" for index in (1, 2, 4, 6, 8)]
    assert first["tasks"] == ["aclnnAllGatherMatmul", *pieces, "aclnnMatmulReduceScatter"]
    whole, piece, *_ = first["commands"]
    assert sum(word.endswith(".xlsx") for word in whole) == 2 and piece[-2:] == ["--shard", "1/11"]
    assert re.match(r"910B group 0: 126 cases.*\n  aclnnAllGatherMatmul\n", call(capsys, "plan", suite)[1])


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ("workbooks", "workboks", [], "910B.sweeps.0.workboks: Extra inputs"),
        ("910B", "910X", [], "no chip is called '910X'"),
        ("= 2\n", "= 0\n", [], "greater than or equal to 1"),
        ("Reduce =", "Reduc =", [], "Did you mean aclnnMatmulAllReduce?"),
        ("flags", "scenes", [], "no scene is called"),
        ("flags", "sheets", [], "has no sheet"),
        ("[[", "[", [], "is not TOML"),
        ("910B", "910C", [], "no case of an operator that is documented for 910C"),
        ("", "", ["--soc", "910D"], "has no chip 910D"),
        ("", "", ["--groups", 2, "--run", 2], "a group from 0 to 1"),
        ("", "", ["--run", 0, "--junit", "all.xml"], "would overwrite the --junit file"),
        ("", "", ["--groups", 3, "--run", 2], "this group has no task"),
    ],
)
def test_a_bad_suite_gets_one_line(suite, capsys, monkeypatch, old, new, flags, message):
    monkeypatch.chdir(suite.parent)  # A refused run still writes its --junit file.
    suite.write_text(SUITE.replace(old, new))
    status, output = call(capsys, "plan", suite, *flags)
    assert status == 2 and message in output and output.count("\n") == 1


@pytest.mark.parametrize("shard", ["4/4", "1", "a/b", "0/0"])
def test_a_bad_shard_is_refused(capsys, shard):
    status, output = call(capsys, "--xlsx", "excel", "--shard", shard)
    assert status == 2 and "such as 0/4" in output


@pytest.mark.slow
def test_an_empty_shard_says_why_and_resumes_no_other(suite):
    words = ["--xlsx", "books", "--cases", 1, "--world_size", 1, "--device", "cpu", "--resume", "--shard"]
    assert launch(suite.parent, *words, "0/2").status == 0
    status, output = launch(suite.parent, *words, "1/2").status_and_output
    assert status == 2 and "this shard is empty: 1 case(s) cannot fill 2 shards" in output
    runs = [load_run(str(folder), suite.parent) for folder in suite.parent.glob("runs/2*")]
    assert sorted((run.info.shard, len(run.records)) for run in runs) == [((0, 2), 1), ((1, 2), 0)]
    assert merge(runs, []).warnings == []


@pytest.mark.slow
def test_two_nights_name_exactly_the_new_failures(suite, capsys):
    folder, database = suite.parent, ["--db", f"sqlite:///{suite.parent}/nights.db"]
    runs = {}
    for night, fault, expected in (("first", "", 0), ("second", "batch_of_3", 1)):
        flags = ["--out", night, "--device", "cpu", "--kernels", ROOT / "tests/tools/faulty_kernels.py"]
        for group in range(2):
            words = ["plan", suite, "--groups", 2, "--run", group, *flags]
            status, output = launch(folder, *words, FAULT=fault).status_and_output
            assert status == expected, output
        runs[night] = sorted(folder.glob(f"{night}/runs/2*"))
        assert call(capsys, "upload", *runs[night], *database)[0] == 0
    broken = ["mar_b3_m4", "mar_b3_m5", "mar_b3_m6"]

    status, output = call(capsys, "report", *runs["second"], "--baseline", *runs["first"], "--out", folder)
    assert status == 0 and "new failure: 3" in output and "warning" not in output
    first, second = ([load_run(str(run), folder) for run in night] for night in runs.values())
    entries = merge(second, first).entries
    assert len(entries) == 6 and sorted(entry.record.case_name for entry in entries if entry.news) == broken
    assert "--shard" not in shlex.split(entries[0].record.repro)
    assert "Missing shard 1/2" in call(capsys, "report", runs["second"][0], "--out", folder)[1]

    _, history = call(capsys, "history", *database)
    assert "Failing: 3 of 6 cases" in history and sorted(re.findall(r"mar_\w+", history)) == broken
    assert set(re.findall(r"since run (\S+),", history)) == {run.info.id for run in second}
