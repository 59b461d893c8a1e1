"""The stand-in itself: the tests of the npu device are only as good as it is."""

import subprocess
import sys

import pytest

from tests.standin.build import HERE
from tests.standin.machine import StandIn

pytestmark = pytest.mark.slow

KEEP_DTYPE = 0


@pytest.fixture(scope="module")
def exercised(tmp_path_factory):
    standin = StandIn(tmp_path_factory.mktemp("standin"))
    command = [sys.executable, "-m", "tests.standin.exercise", standin.folder / "store"]
    subprocess.run(command, env=standin.environment(), cwd=HERE.parents[1], check=True, timeout=300)
    return standin


def test_a_missing_operator_leaves_a_plog_line_on_each_rank(exercised):
    plogs = exercised.folder.glob("log/debug/plog/*.log")
    assert ["errno[561003] OpName:[aclnnSin]" in plog.read_text() for plog in plogs] == [True, True]


def test_torchair_converts_for_real(exercised):
    [graph] = exercised.calls("GeGraph")
    [fused] = [operator for operator in graph["operators"] if operator["type"] == "MatmulReduceScatter"]
    assert (graph["dynamic"], fused["rank_size"], fused["reduce_op"]) == (False, 2, "sum")


def test_the_cascade_turns_hf32_off(exercised):
    [call] = [call for call in exercised.calls("aclnnMatmul") if call["x1"]["dtype"] == "float32"]
    assert call["cube_math"] == KEEP_DTYPE
