"""The routing, grouped, all-to-all and Engram operators through the real torch_npu, over the stand-in."""

import os
from functools import cache

import pytest

from tests.npu import expert_packages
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
from tests.tool import ROOT

pytestmark = pytest.mark.slow

RANKS = {"910B": 2, "910C": 4, "910D": 2}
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

    rows = [
        case(MATMUL_FIRST, "matmul_first"),
        case(MATMUL_FIRST, "matmul_first_all_on", **ALL_ON),
        case(EXCHANGE_FIRST, "exchange_first", exchanged_out=False),
        case(EXCHANGE_FIRST, "exchange_first_all_on", **ALL_ON),
    ]
    for op, name in BOTH_WAYS.items() if chip != "910B" else ():
        rows += [
            case(op, name, routing="even"),
            case(op, f"{name}_all_on", **ALL_ON, routing="even", permute_out=True),
            case(op, f"{name}_empty", routing="empty_ranks"),
            case(op, f"{name}_zero", zero_rank=True),
        ]
    if chip == "910C":
        rows += [case(op, f"{name}_groups", {"ep_size": 2, "tp_size": 2}) for op, name in BOTH_WAYS.items()]
    if chip != "910D":
        everything = {
            "shard_type": 1,
            "bias_axes": 3,
            "activation": "gelu",
            "gather_out": True,
            "feature": True,
        }
        rows += [
            case(BATCHED, "batched"),
            case(BATCHED, "batched_all_on", **ALL_ON, **everything),
            case(GROUPED, "grouped"),
            case(GROUPED, "grouped_all_on", **ALL_ON, split_item=3),
        ]
    if chip != "910C":
        rows += [case(FETCH, "fetch", ids="beyond"), case(GRADIENT, "gradient", ids="one_owner")]
    return rows


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """The sweep of a chip. The 910B server has no optional package."""

    @cache
    def swept(chip):
        standin = StandIn(tmp_path_factory.mktemp(chip), chip)
        environment = standin.environment()
        if chip != "910B":
            expert_packages.install(standin.folder / "site")
            environment["PYTHONPATH"] += f"{os.pathsep}{standin.folder / 'site'}{os.pathsep}{ROOT}"
        return sweep(standin, rows_for(chip), "--timeout", 60, ranks=RANKS[chip], environment=environment)

    return swept


def mock_calls(swept, entry):
    return expert_packages.calls(swept.standin.folder, entry)


@pytest.mark.parametrize("chip", ["910C", "910D"])
def test_every_case_passes_with_an_exact_probe_unless_it_has_an_activation(on, chip):
    records = on(chip).run.records
    assert {r.case_name: r.status for r in records} == {
        cells["case_name"]: "PASS" for _, cells in rows_for(chip)
    }
    assert {r.case_name for r in records if "not exact" in "".join(r.notes)} <= {"batched_all_on"}


@pytest.mark.parametrize("chip", RANKS)
def test_matmul_all_to_all(on, chip):
    y = tensor("float16", 32 * RANKS[chip], 16 // RANKS[chip])
    on(chip).assert_passed_through("matmul_first", MATMUL_FIRST, x2=tensor("float16", 24, 16), bias=None, y=y)
    x2, bias = tensor("bfloat16", 24, 16, transposed=True), tensor("float32", 16)
    on(chip).assert_passed_through("matmul_first_all_on", MATMUL_FIRST, x2=x2, bias=bias)


@pytest.mark.parametrize("chip", RANKS)
def test_all_to_all_matmul(on, chip):
    m, k = 32 // RANKS[chip], 24 * RANKS[chip]
    on(chip).assert_passed_through("exchange_first", EXCHANGE_FIRST, bias=None, all_to_all_out=None)
    x2, joined = tensor("bfloat16", k, 16, transposed=True), tensor("bfloat16", m, k)
    on(chip).assert_passed_through("exchange_first_all_on", EXCHANGE_FIRST, x2=x2, all_to_all_out=joined)


@pytest.mark.parametrize("chip", ["910C", "910D"])
@pytest.mark.parametrize("op", BOTH_WAYS)
def test_the_routed_operators_get_counts_and_stored_weights(on, chip, op):
    ranks = RANKS[chip]
    rows = 32 if op == DISPATCH else 32 // ranks
    even = dict.fromkeys(("send_counts", "recv_counts"), [rows // ranks // 2] * 2 * ranks)
    plain = {"weight": tensor("float16", 2, 24, 16), "transpose_weight": False, "mm_x": None}
    on(chip).assert_passed_through(BOTH_WAYS[op], op, ep_size=ranks, send_counts_tensor=None, **even, **plain)
    on(chip).assert_passed_through(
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
    swept, name = on("910C"), f"{BOTH_WAYS[op]}_groups"
    swept.assert_passed_through(name, op, ep_size=2)
    assert len(swept.calls(name, op)[0]["send_counts"]) == 4
    assert swept.calls(name, "aclnnGroupedMatmulV4", "aclnnGroupedMatmulV5")


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("batched", "mindspeed"),
        ("grouped", "mindspeed"),
        ("fetch", "cann_ops_transformer"),
        ("gradient", "cann_ops_transformer"),
    ],
)
def test_an_unbound_operator_is_skipped_for_its_package(on, name, package):
    record = on("910B").record(name)
    assert record.status == "SKIP" and f"needs the package {package}" in record.message


def test_mindspeed_gets_both_groups_and_only_the_keywords_that_are_set(on):
    groups = {"ep": [0, 2], "tp": [0, 1]}
    assert mock_calls(on("910C"), "npu_alltoall_allgather_bmm") == [
        {"x": "npu float16 [4, 32, 24]", "strides": [768, 16, 1], **groups},
        {
            "x": "npu bfloat16 [4, 32, 24]",
            "strides": [384, 1, 24],
            **groups,
            "bias": "npu float32 [2, 1, 16]",
            "shard_type": 1,
            "act_type": "gelu",
            "need_allgather_out": True,
            "need_activation_feature": True,
        },
    ]


def test_mindspeed_gets_lists_of_each_ranks_slices(on):
    assert mock_calls(on("910C"), "npu_grouped_mat_mul_all_reduce") == [
        {
            "x": ["npu float16 [32, 6]", "npu float16 [16, 6]"],
            "weight": ["npu float16 [6, 16]", "npu float16 [6, 15]"],
        },
        {
            "x": ["npu bfloat16 [48, 6]"],
            "weight": ["npu bfloat16 [6, 16]"] * 2,
            "bias": ["npu float32 [16]"] * 2,
            "group_list": [32, 48],
            "split_item": 3,
        },
    ]


def test_the_elastic_buffer_gets_a_host_table_and_device_ids(on):
    swept, inference = on("910D"), {"backend": "hccl", "num_cpu_bytes": 2 << 20}
    training = inference | {"num_max_tokens_per_rank": 7, "with_grad": True}
    assert mock_calls(swept, "ElasticBuffer") == [inference, training]
    assert mock_calls(swept, "engram_write") == [{"storage": "cpu bfloat16 [9, 128]"}]
    assert mock_calls(swept, "engram_fetch") == [{"indices": "npu int32 [7]"}]
    assert mock_calls(swept, "engram_fetch_grad") == [{"grad_fetched": "npu bfloat16 [7, 128]"}]
