"""Every registered operator conforms, and each check refuses an operator that is made to fail it."""

import re

import pytest

from mc2_harness.op_interface.loading import load_operators
from tests.conformance.sources import PLUGIN, RIGHT
from tests.tool import launch

WITHOUT_RANKS = {
    "IllegalExample": "the example 'odd' is not legal: .*33 rows are too odd",
    "IllegalModel": "the example 'odd' is not legal",
    "UnreadableIllegal": "the illegal example 'words' cannot reach the kernel: .*many",
    "DeadChoice": "no legal case has dtype='fp16'",
    "NoCase": "found no legal case",
    "OnlyFirstRank": "OnlyFirstRank.inputs .*IndexError",
    "OneRange": "the generated case .* is not legal: x1_range: no other range",
    "WrongPoint": r"point\(\) is not the inverse of cells\(\): m \d+ became 1",
    "ChangingDefault": r"a workbook changes serial from \d+ to \d+",
    "NoGolden": "has no method golden",
}
ON_RANKS = {
    "NoSum": "scene npu: FAIL .*missing-rank.*\n +rerun: mc2-test --xlsx .* --plugin ",
    "Unsteady": "scene determin: FAIL .*nondeterministic",
}


def reports(run):
    """What is printed for each operator, by its name."""
    return dict(re.findall(r"^(\w+): (.*(?:\n  .*)*)", run.stdout, re.MULTILINE))


@pytest.mark.slow
def test_every_registered_operator_conforms(tmp_path):
    run = launch(tmp_path, "conform")
    assert (run.status, reports(run)) == (0, dict.fromkeys(load_operators(), "ok"))


@pytest.fixture(scope="module")
def without_ranks(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("conform"), "conform", "--plugin", PLUGIN, "--scenes")


@pytest.mark.parametrize("name", WITHOUT_RANKS)
def test_a_wrong_declaration_is_named(without_ranks, name):
    assert re.search(WITHOUT_RANKS[name], reports(without_ranks)[name])


def test_only_the_plugins_operators_are_checked(without_ranks):
    assert reports(without_ranks).keys() == {"Right", *WITHOUT_RANKS, *ON_RANKS}
    assert (
        without_ranks.status == 1 and "3 of 13 operator(s) conform, with no case run" in without_ranks.stdout
    )
    assert not list(without_ranks.folder.iterdir())


@pytest.mark.slow
def test_a_wrong_kernel_fails_in_the_scene_that_shows_it(tmp_path):
    run = launch(tmp_path, "conform", "Right", *ON_RANKS, "--plugin", PLUGIN)
    assert (run.status, reports(run)["Right"]) == (1, "ok")
    for name, problem in ON_RANKS.items():
        assert re.search(problem, reports(run)[name])


@pytest.mark.slow
def test_cases_without_a_result_are_a_problem(tmp_path):
    dies_in_the_sweep = "import os, sys\nif '--xlsx' in sys.argv:\n    os._exit(0)\n"
    (tmp_path / "dies.py").write_text(RIGHT + dies_in_the_sweep)
    run = launch(tmp_path, "conform", "--plugin", "dies.py", "--scenes", "npu")
    assert run.status == 1 and "3 case(s) have no result" in run.stdout


def test_a_scene_with_nothing_to_run_is_a_problem(tmp_path):
    run = launch(tmp_path, "conform", "Right", "--plugin", PLUGIN, "--scenes", "dfx")
    assert run.status == 1 and "declare `illegal` examples" in run.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("aclnnMatmulAllReduse", "Did you mean aclnnMatmulAllReduce?"),
        ("--scenes npv", "no scene is called 'npv'"),
        (f"--kernels {PLUGIN.name} --scenes", "would do nothing"),
        ("--server_num 2 --dev_num 1 --master_ip 127.0.0.1", "starts its own ranks"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, words, message):
    (tmp_path / PLUGIN.name).touch()
    run = launch(tmp_path, "conform", *words.split())
    [line] = run.stderr.splitlines()
    assert run.status == 2 and message in line
