"""The pytest plug-in, in a copy of the example repository."""

import os
import shutil
import subprocess
import sys

import pytest
from junitparser import JUnitXml

from tests.tool import ROOT

pytestmark = pytest.mark.slow
MORE_TESTS = """
import unittest
import pytest
from test_kernels import FLAGS

CASES = [
    pytest.param({"m": 65, "n": 8}, id="wrong"),
    pytest.param({"m": 1, "size": 8}, id="never_ran", marks=pytest.mark.xfail),
    pytest.param({"m": 1, "world_size": 4}, id="too_many_ranks"),
    pytest.param({"m": 3}, id="left_out", marks=pytest.mark.skip),
]

@pytest.mark.mc2("LinearResidual", CASES, **FLAGS)
def test_more(mc2_case):
    pass

class TestOld(unittest.TestCase):
    @pytest.mark.mc2("LinearResidual.csv", **FLAGS)
    def test_method(self):
        pass

@pytest.mark.xfail
@pytest.mark.mc2("LinearResidual.csv", num=1, kernels="absent.py")
def test_refused(mc2_case):
    pass
"""


@pytest.fixture
def repository(tmp_path):
    return shutil.copytree(ROOT / "examples/kernel_repo", tmp_path / "repository")


def run_pytest(folder, *words):
    """Each test's outcome and message, and all that it printed."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "pytest_mc2",
        "--junitxml=out.xml",
        "--basetemp=../temp",
        *words,
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    [suite] = JUnitXml.fromfile(str(folder / "out.xml"))
    results = {case.name: next(iter(case.result), None) for case in suite}
    return {
        name: (type(each).__name__, each.message) if each is not None else "passed"
        for name, each in results.items()
    }, done.stdout


def test_each_case_is_a_test_and_the_ranks_start_once(repository):
    (repository / "test_more.py").write_text(MORE_TESTS)
    results, _ = run_pytest(repository)
    assert list(results.values()).count("passed") == 8 and results["test_workbook[odd_sizes]"] == "passed"
    assert results["test_workbook[one_row_past_a_tile]"] == ("Skipped", "the last row is not summed")
    for name, outcome, words in (
        ("test_more[wrong]", "Failure", "row 64"),
        ("test_more[never_ran]", "Failure", "no such parameter"),
        ("test_more[too_many_ranks]", "Skipped", "it needs 4 ranks"),
        ("test_method", "Failure", "made no case"),
        ("test_refused[one_token]", "Failure", "absent.py: no such file"),
    ):
        assert results[name][0] == outcome and words in results[name][1], name
    [plan] = repository.parent.glob("temp/mc2[0-9]/runs/2*/plan.jsonl")
    assert len(plan.read_text().splitlines()) == 12

    assert list(run_pytest(repository, "--lf", "-k", "not refused and not never and not method")[0]) == [
        "test_more[wrong]"
    ]
    [plan] = repository.parent.glob("temp/mc2[0-9]/runs/2*/plan.jsonl")
    assert len(plan.read_text().splitlines()) == 1


def test_a_wrong_mark_stops_the_collection(repository):
    marks = {
        '"absent.csv"': "cannot read",
        '"LinearResidual.csv", k="nothing"': "matches none",
        '"LinearResidual.csv", marks={"gone": pytest.mark.xfail}': "marks are not case names: gone",
        '"LinearResidual", []': "it has no cases",
    }
    for number, mark in enumerate(marks):
        text = f"import pytest\n@pytest.mark.mc2({mark})\ndef test(mc2_case): pass\n"
        (repository / f"test_{number}.py").write_text(text)
    results, output = run_pytest(repository)
    assert [each[0] for each in results.values()] == ["Error"] * 4
    assert all(message in output for message in marks.values())


def test_a_project_that_does_not_use_it_imports_nothing_more(tmp_path):
    (folder := tmp_path / "other").mkdir()
    (folder / "test_other.py").write_text(
        "import sys\ndef test():\n    assert not {'mc2_harness', 'torch', 'pydantic'} & sys.modules.keys()\n"
    )
    assert run_pytest(folder)[0] == {"test": "passed"}
