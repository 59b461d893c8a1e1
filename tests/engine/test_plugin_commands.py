"""Every command on an operator from a plug-in, and on plug-ins that are broken."""

import json
import shlex
from pathlib import Path

import pytest

from tests.sweeps.books import ALL_REDUCE, book, case
from tests.tool import launch, statuses

pytestmark = pytest.mark.slow

PLUGIN, KERNELS = (
    Path(__file__).with_name(f"{name}.txt").read_text() for name in ("plugin", "plugin_kernels")
)
OWN = ("--plugin", "ops.py")
RANKS = ("--kernels", "kernels.py", "--world_size", 2)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "ops.py").write_text(PLUGIN)
    (tmp_path / "broken.py").write_text(PLUGIN.replace("def golden", "def gold"))
    (tmp_path / "kernels.py").write_text(KERNELS)
    return tmp_path


def test_a_sweep_with_no_workbook_reruns_resumes_reports_and_uploads(folder):
    words = (*OWN, *RANKS, "--op", "SumNorm", "--set", "m=4,9", "k=64", "--junit", "junit.xml")
    first = launch(folder, *words, FAULT="1")
    assert first.status == 1 and [each.value for each in (r.status for r in first.run.records)] == [
        "PASS",
        "FAIL",
    ]
    assert 'failures="1"' in (folder / "junit.xml").read_text()
    assert launch(folder, "report", "--gate", "all").status == 1
    assert "(2 cases on cpu): uploaded" in launch(folder, "upload").stdout
    assert "0 cases (2 already done)" in launch(folder, *words, "--resume").stdout
    failure = first.run.records[1]
    [again] = launch(folder, *shlex.split(failure.repro)[1:], FAULT="1").run.records
    assert (again.case_name, again.message) == (failure.case_name, failure.message)


def test_the_commands_that_start_no_rank(folder):
    assert "SumNorm" in launch(folder, "ops", *OWN).stdout
    assert launch(folder, "generate", "SumNorm", "--count", 5, *OWN).status == 0
    assert launch(folder, "init", "--op", "SumNorm", *OWN).status == 0
    assert {path.name for path in folder.glob("*/*.xlsx")} == {"SumNorm.xlsx"}
    checked = launch(folder, "check", "excel", "SumNorm.generated.xlsx", *OWN)
    assert checked.status == 0 and "38 case(s) checked: 0 error(s)" in checked.stdout
    (folder / "suite.toml").write_text('[[910B.sweeps]]\nworkbooks = ["excel"]')
    [group] = json.loads(launch(folder, "plan", "suite.toml", "--json", *OWN).stdout)["910B"]
    assert group["tasks"] == ["SumNorm"] and group["commands"][0][:2] == list(OWN)


def test_shrink(folder):
    shrunk = launch(
        folder, "shrink", *OWN, *RANKS, "--op", "SumNorm", "--set", "m=12", "k=16", "n=8", FAULT="1"
    )
    assert shrunk.status == 0 and "smallest: fp16_m5_k16_n8" in shrunk.stdout


def test_selftest(folder):
    assert launch(folder, "selftest", "SumNorm", *OWN, *RANKS).status == 0


@pytest.mark.parametrize(
    ("words", "status", "kind"),
    [
        ("--op SumNorm", 2, "error"),
        ("shrink --op SumNorm --set m=1", 2, "error"),
        ("generate SumNorm", 2, "error"),
        ("ops SumNorm", 2, "error"),
        ("init --op SumNorm", 2, "error"),
        ("ops", 0, "warning"),
        (f"--op {ALL_REDUCE} --set m=1 --world_size 1", 0, "warning"),
    ],
)
def test_a_broken_plugin_gets_one_line(folder, words, status, kind):
    run = launch(folder, *words.split(), "--plugin", "broken.py")
    [line] = run.stderr.splitlines()
    assert run.status == status and line.startswith(kind) and "SumNorm" in line and "golden" in line


def test_a_broken_plugin_costs_only_its_own_cases(folder):
    path = book(folder, [case("only")])
    (folder / "SumNorm.xlsx").write_bytes(path.read_bytes())
    book(folder, [case("other")])
    run = launch(folder, "--xlsx", ".", "--plugin", "broken.py", "--world_size", 1)
    assert (run.status, statuses(run.records)) == (1, {"only": "ERROR", "other": "PASS"})
    assert run.output.count("golden") == 1


def test_an_error_in_a_hook_of_the_leader_costs_the_case(folder):
    (folder / "ops.py").write_text(
        PLUGIN + "\n    def warnings(self):\n        yield from [][0] if self.m == 4 else ()\n"
    )
    run = launch(folder, *OWN, *RANKS, "--op", "SumNorm", "--set", "m=4")
    assert run.status == 1 and "SumNorm.warnings (ops.py, line" in run.run.records[0].message
