"""Every scene on every operator, in one folder and in the order in which users run them."""

import shutil
from dataclasses import replace

import pytest

from mc2_harness.cases.writer import write_workbook
from mc2_harness.scenes.table import SCENES
from mc2_harness.tools.generate.shipped import sheets_of
from op_class.registry import operators
from tests.operators.optional_parts import with_cpp_golden
from tests.tool import launch

pytestmark = pytest.mark.slow

RANKS = 4
SINGLE = [name for name in SCENES if not name.startswith("one_hccl")]
FLAGS = {"performance": ("--time-budget", 0.01), "graph": ("--sheet", "dynamic")}
SAVING_AND_READING = ("mc2_save_npu", "compare", "aclnn_golden", "aclnn")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for name, op in operators().items():
        sheets = sheets_of(op)
        fitting = {
            sheet: [row for row in sheets[sheet] if (row.get("world_size") or 0) <= RANKS]
            for sheet in ("Sheet1", "exception")
        }
        first = min(fitting["Sheet1"], key=lambda row: row.get("world_size") or 2)
        first |= {"world_size": first.get("world_size") or 2}
        fitting |= {"Sheet1": [first | {"graph_type": 1}], "dynamic": [first | {"graph_type": 2}]}
        write_workbook(folder / "books" / f"{name}.xlsx", fitting, op)
    return folder


def assert_all_pass(folder, scene, *flags, names=None):
    names = names or operators()
    books = [f"books/{name}.xlsx" for name in names]
    run = launch(folder, "--xlsx", *books, "--world_size", RANKS, "--scene", scene, *flags)
    assert {record.op for record in run.run.records} == set(names)
    assert [f"{each.case_name}: {each.message}" for each in run.run.records if each.status != "PASS"] == []


@pytest.mark.parametrize("scene", [name for name in SINGLE if name not in SAVING_AND_READING])
def test_a_legal_case_of_each_operator_passes(folder, scene):
    assert_all_pass(folder, scene, *FLAGS.get(scene, ()))


def test_saved_outputs_of_each_operator_pass(folder):
    assert_all_pass(folder, "mc2_save_npu")
    assert_all_pass(folder, "compare")


def test_the_cpp_golden_of_each_operator_passes(folder):
    if not all(map(shutil.which, ("c++", "cmake", "make"))):
        pytest.skip("the C++ golden needs c++, cmake and make")
    assert_all_pass(folder, "aclnn_golden", names=with_cpp_golden())
    assert_all_pass(folder, "aclnn", names=with_cpp_golden())


def test_every_shipped_illegal_case_is_refused(folder):
    run = launch(folder, "--xlsx", "books", "--world_size", RANKS, "--scene", "dfx", "--sheet", "exception")
    assert {record.op for record in run.run.records} == set(operators())
    others = [each for each in run.run.records if each.status != "PASS"]
    assert [
        each.message for each in others if each.status != "SKIP" or "illegal only on" not in each.message
    ] == []


def test_a_range_name_is_the_same_scene():
    for name in set(SINGLE) - {"performance"}:
        assert replace(SCENES[f"one_hccl_{name}"], name=name) == SCENES[name]
