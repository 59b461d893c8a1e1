"""Kernels with the faults that are particular to an operator. Each must fail, and the correct ones pass."""

import pytest

from mc2_harness.op_interface.points import cells_of
from op_class.registry import operators
from tests.operators import subtle_kernels
from tests.operators.subtle_kernels import FAULTS, STEP
from tests.sweeps.books import book
from tests.tool import launch

pytestmark = pytest.mark.slow

NORM, DYNAMIC = "aclnnMatmulAllReduceAddRmsNorm", "aclnnAlltoAllQuantMatmul"
CORRECT = ("correct", "written_otherwise")
SIZES = {"m": 32, "k": 128, "k2": 128, "e": 2, "ranks": 2}


def modes(op, *numbers):
    return [operators()[op].options["mode"][number] for number in numbers]


SUBJECTS = {
    "plain_norm": (NORM, {}, {"epsilon": 0.5}),
    "norm_in_place": (NORM, {"in_place": True}, {}),
    "int8_norm_in_place": (NORM, {"in_place": True, "kind": "quant"}, {}),
    **{
        f"shard{number}": (
            "aclnnBatchMatMulReduceScatterAlltoAll",
            {"ranks": 4, "m": 4, "shard_type": number, "bias_axes": 3},
            {},
        )
        for number in (0, 1)
    },
    **{
        f"{op}_{mode}": (op, {"mode": mode, "shared": True}, {})
        for op, numbers in {
            "aclnnQuantMatmulAlltoAll": (0, 1),
            DYNAMIC: (1, 4, 5),
            "aclnnAlltoAllvQuantGroupedMatMul": (0, 1),
            "aclnnQuantGroupedMatMulAlltoAllv": (0, 1),
        }.items()
        for mode in modes(op, *numbers)
    },
}


def rows_of(subject):
    name, point, cells = SUBJECTS[subject]
    op = operators()[name]
    for place, fault in enumerate(["correct", *FAULTS[op.entry + "_" * point.get("in_place", False)]], 1):
        n = place * STEP // (2 if point.get("shard_type") == 0 else 1)
        row = cells_of(op, SIZES | point | {"n": n, "n2": n}) | cells
        if name == DYNAMIC:  # A small bias is the hardest to see.
            row["input_tensor_range"][2] = (-1, 1)
        yield {"case_name": f"{subject} {fault}", **row}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subtle")
    names = {op: None for op, _, _ in SUBJECTS.values()}
    for op in names:
        book(
            folder,
            [row for subject in SUBJECTS if SUBJECTS[subject][0] == op for row in rows_of(subject)],
            op,
        )
    books = [f"{op}.xlsx" for op in names]
    return launch(folder, "--xlsx", *books, "--kernels", subtle_kernels.__file__).records


@pytest.mark.parametrize("subject", SUBJECTS)
def test_only_the_correct_kernels_pass(records, subject):
    found = {row["case_name"]: records[row["case_name"]].status.value for row in rows_of(subject)}
    assert found == {name: "PASS" if name.endswith(CORRECT) else "FAIL" for name in found}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("plain_norm works_in_place", "its input residual"),
        ("norm_in_place changes_gamma", "its input gamma"),
        ("norm_in_place writes_past_the_residual", "the memory next to its input residual"),
        ("norm_in_place residual_not_updated", "new_residual"),
    ],
)
def test_only_the_residual_may_change_and_only_in_place(records, name, message):
    assert message in records[name].message
