"""The routing, grouped, all-to-all and Engram operators through the real torch_npu, over the stand-in."""

from functools import cache

import pytest

from tests.npu.sweeps import row, sweep, tensor
from tests.operators.routing_rows import (
    BATCHED,
    COMBINE,
    DISPATCH,
    EXCHANGE_FIRST,
    FETCH,
    GRADIENT,
    GROUPED,
    MATMUL_FIRST,
)
from tests.standin.machine import StandIn

pytestmark = pytest.mark.slow

RANKS = {"910B": 2, "910C": 4, "910D": 4}
SIZES = {
    "m": 32,
    "e": 2,
    "k": 24,
    "n": 16,
    "k2": 12,
    "n2": 20,
    "groups": 2,
    "entries": 9,
    "hidden": 128,
    "tokens": 7,
}
ALL_ON = {"dtype": "bf16", "transposed": True, "shared": True, "shared_transposed": True, "bias": True}
BOTH_WAYS = {DISPATCH: "dispatch", COMBINE: "combine"}


def rows_for(chip):
    def case(op, name, cells=None, **point):
        return row(op, name, cells, **SIZES | {"ranks": RANKS[chip]} | point)

    if chip == "910B":
        return [case(GROUPED, "grouped"), case(GROUPED, "grouped_all_on", **ALL_ON, split_item=2)]
    if chip == "910C":
        everything = {
            "shard_type": 1,
            "bias_axes": 3,
            "activation": "gelu",
            "gather_out": True,
            "feature": True,
        }
        return [case(BATCHED, "batched"), case(BATCHED, "batched_all_on", **ALL_ON, **everything)]
    rows = [
        case(MATMUL_FIRST, "matmul_first"),
        case(MATMUL_FIRST, "matmul_first_all_on", **ALL_ON),
        case(EXCHANGE_FIRST, "exchange_first", exchanged_out=False),
        case(EXCHANGE_FIRST, "exchange_first_all_on", **ALL_ON),
        case(FETCH, "fetch"),
        case(GRADIENT, "gradient", ids="one_owner"),
    ]
    for op, name in BOTH_WAYS.items():
        rows += [
            case(op, name, routing="even"),
            case(op, f"{name}_all_on", **ALL_ON, routing="even", permute_out=True),
            case(op, f"{name}_groups", {"ep_size": 2, "tp_size": 2}),
        ]
    return rows


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """The sweep of a chip."""

    @cache
    def swept(chip):
        standin = StandIn(tmp_path_factory.mktemp(chip), chip, packages=True)
        return sweep(standin, rows_for(chip), "--timeout", 60, ranks=RANKS[chip])

    return swept


@pytest.mark.parametrize("chip", RANKS)
def test_every_case_passes_with_an_exact_probe_unless_it_has_an_activation(on, chip):
    records = on(chip).run.records
    assert {r.case_name: r.status for r in records} == {
        cells["case_name"]: "PASS" for _, cells in rows_for(chip)
    }
    assert {r.case_name for r in records if "not exact" in "".join(r.notes)} <= {"batched_all_on"}


def test_matmul_all_to_all(on):
    x2, y = tensor("float16", 24, 16), tensor("float16", 128, 4)
    on("910D").assert_passed_through("matmul_first", MATMUL_FIRST, x2=x2, bias=None, y=y)
    x2, bias = tensor("bfloat16", 24, 16, transposed=True), tensor("float32", 16)
    on("910D").assert_passed_through("matmul_first_all_on", MATMUL_FIRST, x2=x2, bias=bias)


def test_all_to_all_matmul(on):
    on("910D").assert_passed_through("exchange_first", EXCHANGE_FIRST, bias=None, all_to_all_out=None)
    x2, joined = tensor("bfloat16", 96, 16, transposed=True), tensor("bfloat16", 8, 96)
    on("910D").assert_passed_through("exchange_first_all_on", EXCHANGE_FIRST, x2=x2, all_to_all_out=joined)


@pytest.mark.parametrize("op", BOTH_WAYS)
def test_the_routed_operators_get_counts_and_stored_weights(on, op):
    swept, rows = on("910D"), 32 if op == DISPATCH else 8
    plain = {"weight": tensor("float16", 2, 24, 16), "transpose_weight": False, "mm_x": None}
    swept.assert_passed_through(BOTH_WAYS[op], op, ep_size=4, send_counts_tensor=None, **plain)
    first = swept.calls(BOTH_WAYS[op], op)[0]
    assert first["send_counts"] == first["recv_counts"] == [rows // 8] * 8
    swept.assert_passed_through(
        f"{BOTH_WAYS[op]}_all_on",
        op,
        weight=tensor("bfloat16", 2, 16, 24),
        mm_x=tensor("bfloat16", rows // 4, 12),
        mm_weight=tensor("bfloat16", 20, 12),
        transpose_weight=True,
        transpose_mm_weight=True,
        **({"permute": True, "permute_out": tensor("bfloat16", 32, 24)} if op == DISPATCH else {}),
    )


@pytest.mark.parametrize("op", BOTH_WAYS)
def test_each_ep_group_has_its_own_communicator(on, op):
    swept, name = on("910D"), f"{BOTH_WAYS[op]}_groups"
    swept.assert_passed_through(name, op, ep_size=2)
    assert len(swept.calls(name, op)[0]["send_counts"]) == 4
    assert swept.calls(name, "aclnnGroupedMatmulV4", "aclnnGroupedMatmulV5")


def test_mindspeed_gets_both_groups_and_every_option(on):
    plain = {"x": tensor("float16", 4, 32, 24), "bias": None, "gather_out": None, "feature": None}
    on("910C").assert_passed_through("batched", BATCHED, ep_size=2, tp_size=2, activation=0, **plain)
    on("910C").assert_passed_through(
        "batched_all_on",
        BATCHED,
        weight=tensor("bfloat16", 2, 24, 16, transposed=True),
        bias=tensor("float32", 2, 1, 16),
        shard_type=1,
        activation=1,
        feature=tensor("bfloat16", 2, 128, 16),
    )


def test_mindspeed_gets_lists_of_each_ranks_slices(on):
    weights = [tensor("float16", 12, 16), tensor("float16", 12, 15)]
    on("910B").assert_passed_through("grouped", GROUPED, weight=weights, bias=None, group_list=None)
    biases, stacked = [tensor("float32", 16)] * 2, [tensor("bfloat16", 48, 16)]
    on("910B").assert_passed_through("grouped_all_on", GROUPED, bias=biases, split_item=2, y=stacked)


def test_each_engram_case_makes_one_buffer_of_its_own_size(on):
    for name, capacity in (("fetch", 0), ("gradient", 7)):
        [buffer] = on("910D").calls(name, "ElasticBuffer")
        assert (buffer["num_cpu_bytes"], buffer["capacity"]) == (2 << 20, capacity)
