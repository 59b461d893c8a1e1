"""Faulty routing kernels on four real ranks: each passes where its fault sleeps, and fails where it wakes."""

from pathlib import Path

import pytest

from mc2_harness.op_interface.points import cells_of
from op_class.registry import operators
from tests.operators.routing_rows import COMBINE, DISPATCH, FETCH, GRADIENT
from tests.sweeps.books import book
from tests.tool import launch

pytestmark = pytest.mark.slow

SIZES = {"m": 256, "k": 32, "n": 16, "routing": "even", "entries": 8, "tokens": 16}
GRID = {"ep_size": 2, "tp_size": 2}
CASES = {
    DISPATCH: {
        "one_group": ({}, {}),
        "consecutive_groups": ({}, GRID | {"ep_ranks_list": [[1, 0], [3, 2]]}),
        "strided_groups": ({}, GRID),
    },
    COMBINE: {"busy_experts": ({"e": 8}, {}), "empty_experts": ({"e": 8, "routing": "empty_experts"}, {})},
    FETCH: {"new_table": ({}, {}), "old_table": ({"dtype": "fp16"}, {})},
    GRADIENT: {
        "distinct_ids": ({}, {"indices": [[1, 9], [1], [], [31, 9, 0]]}),
        "repeated_ids": ({}, {"indices": [[1, 9], [1], [], [31, 9, 9]]}),
    },
}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routing")
    for op, cases in CASES.items():
        rows = [
            {"case_name": name, **cells_of(operators()[op], SIZES | point), **cells}
            for name, (point, cells) in cases.items()
        ]
        book(folder, rows, op)
    kernels = Path(__file__).with_name("routing_kernels.py")
    return launch(folder, "--xlsx", folder, "--world_size", 4, "--kernels", kernels).records


@pytest.mark.parametrize(
    "name", ["one_group", "consecutive_groups", "busy_experts", "new_table", "distinct_ids"]
)
def test_a_fault_that_sleeps_passes(records, name):
    assert records[name].status == "PASS"


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("strided_groups", [1, 2]),
        ("empty_experts", [0, 1, 2, 3]),
        ("old_table", [0, 1, 2, 3]),
        ("repeated_ids", [1]),
    ],
)
def test_a_fault_that_wakes_fails_on_its_ranks(records, name, ranks):
    assert (records[name].status, records[name].ranks) == ("FAIL", ranks)
