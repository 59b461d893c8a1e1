"""What each chip and release of CANN takes, as `check`, `generate`, `hunt` and the sweeps are told."""

from itertools import islice

import pytest

from mc2_harness.devices.choice import chip_called, model_called
from mc2_harness.engine.config import RunConfig
from mc2_harness.op_interface.limits import Limit, Target
from mc2_harness.op_interface.objections import objections, skip_reasons, why_not_to_try
from mc2_harness.op_interface.points import example_cells, legal
from mc2_harness.op_interface.space import Example
from mc2_harness.scenes.table import SCENES
from mc2_harness.tools.generate.draws import generate
from mc2_harness.tools.generate.scope import Scope
from mc2_harness.tools.hunt.batches import drawn_cases
from op_class.gather_scatter.v2_cases import E1M2_INPUTS
from op_class.parts.modes import Mode
from op_class.registry import operators
from tests.operators.quant_rows import E4M3, GATHER, PLAIN_V2, SCATTER, SHARE, SUM, V3, V4, WEIGHT

MATMUL_FIRST, EXCHANGE_FIRST = "aclnnMatmulAlltoAll", "aclnnAlltoAllMatmul"
DISPATCH, COMBINE = "aclnnAlltoAllvGroupedMatMul", "aclnnGroupedMatMulAlltoAllv"
E1M2 = E1M2_INPUTS.point
UNTRANSPOSED_MX = {"mode": Mode.of(dtype=E4M3, out="bf16", blocking="mx"), "k": 256, "n": 40}
GROUPS = {"mode": Mode.of(dtype2="int8", group=32), "k": 64, "n": 32}
ROUTED = {"m": 512, "k": 64, "n": 32}
B, C, D = (Target(chip) for chip in ("910B", "910C", "910D"))
BF16_BIAS = {"is_bias": True, "input_tensor_dtype": ["bf16"] * 3}


def case(name, point, cells=None):
    op = operators()[name]
    operator = legal(op, example_cells(op, Example("case", {"ranks": 8, **point}, cells)), 8)
    assert operator is not None
    return operator


# An operator, a point, cells, the rule's words, the targets that refuse the case, and some that take it.
RULES = {
    "transposed_x2": (MATMUL_FIRST, {"transposed": True}, None, "not transposed", [B, C], [D]),
    "transposed_x2_after": (EXCHANGE_FIRST, {"transposed": True}, None, "not transposed", [B, C], [D]),
    "combine_on_910b": (COMBINE, ROUTED, None, "not documented for 910B", [B], [C, D]),
    "idle_rank": (COMBINE, ROUTED | {"zero_rank": True}, None, "receives a row", [C, D], []),
    "whole_top_k": (COMBINE, ROUTED | {"m": 520, "shared": True}, None, "multiple of the rows", [C, D], []),
    "rows_of_a_sum": (SUM, {"m": 9}, None, "divide by the ranks", [D], []),
    "e1m2_gather": (GATHER, E1M2, None, "fp4_e1m2", [D], []),
    "e1m2_scatter": (SCATTER, E1M2, None, "fp4_e1m2", [D], []),
    "e1m2_all_reduce": (V4, E1M2, None, "fp4_e1m2", [D], []),
    "comm_scale_axes": (V3, {"n": 8}, {"commquant_scale1_shape": [1, 8]}, "number of axes", [B], [D]),
    "small_pairs": (DISPATCH, ROUTED, None, "2 to 100 MB", [Target("910C", "8.5.0.alpha001")], [C, D]),
    "small_pairs_back": (
        COMBINE,
        ROUTED,
        None,
        "2 to 100",
        [Target("910C", "8.2.RC1")],
        [Target("910C", "9.2.0")],
    ),
    "nz_groups": (WEIGHT, GROUPS | {"nz": True}, None, "an NZ weight", [B, D], [Target("910B", graph=False)]),
    "nz_floats": (V4, {"nz": True}, None, "no NZ layout", [D], [Target("910D", graph=False)]),
    "block_size": (SCATTER, {}, {"block_size": 128}, "block_size is 0", [D], [B]),
    "joined_k": (EXCHANGE_FIRST, {"k": 4376}, None, "35000", [B], [C, D]),
    "joined_k_anywhere": (EXCHANGE_FIRST, {"k": 8192}, None, "65535", [C, D], []),
    "long_k": (MATMUL_FIRST, {"k": 65536}, None, "65535", [B, C, D], []),
    "long_n": (MATMUL_FIRST, {"n": 368648}, None, "368640", [B], [C, D]),
    "bf16_bias": (MATMUL_FIRST, {}, BF16_BIAS, "bias is fp32 for bf16", [B, C], [D]),
    "49_experts": (DISPATCH, ROUTED | {"ranks": 2, "e": 49}, None, "1 to 48", [D], []),
    "unaligned_groups": (WEIGHT, GROUPS | {"k": 65}, None, "multiples of 32", [D], [B]),
    "product_size": (SCATTER, {"m": 65544, "n": 32768}, None, "16 x 256 MB", [D], [B]),
    "first_product_size": ("aclnnMatmulReduceScatter", {"m": 65544, "n": 32768}, None, "16 x 256", [D], [B]),
    "gathered_size": (GATHER, {"m": 2**17, "k": 8192}, None, "63 x 256 MB", [D], [B]),
    **{
        f"{name}_on_950pr": (name, point, None, "950DT", [Target("950PR")], [Target("950DT"), D])
        for name, point in ((DISPATCH, ROUTED), (COMBINE, ROUTED), (SUM, {"m": 8}), (SHARE, {}))
    },
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_holds_only_where_cann_has_it(rule):
    name, point, cells, words, refusing, taking = RULES[rule]
    operator = case(name, point, cells)
    for target in refusing:
        [objection] = objections(operator, target)
        assert words in objection
    assert [objections(operator, target) for target in taking] == [[]] * len(taking)


TAKEN = {
    "48_experts": (DISPATCH, ROUTED | {"ranks": 4, "e": 48}, None, D),
    "unaligned_weight": (WEIGHT, {"k": 65, "n": 33}, None, D),
    "weight_without_k": (WEIGHT, {"k": 32}, {"input_tensor_shape": [[1, 0], [0, 1], [1]]}, D),
    "x3_without_k": (PLAIN_V2, {"k": 0}, None, B),
    "nothing_to_gather": ("aclnnAllGatherMatmul", {"m": 0}, None, B),
    "no_block_size": (SCATTER, {}, {"block_size": None}, D),
    "untransposed_mx": (GATHER, UNTRANSPOSED_MX, None, D),
    "untransposed_mx_scale": (V4, UNTRANSPOSED_MX, {"dequant_scale_shape": [4, 40, 2]}, D),
    "pairs_of_2_mb": (DISPATCH, {"m": 8192, "k": 1024, "routing": "even"}, None, Target("910C", "8.5.0")),
}


@pytest.mark.parametrize("label", TAKEN)
def test_what_cann_takes_draws_no_objection(label):
    name, point, cells, target = TAKEN[label]
    assert objections(case(name, point, cells), target) == []


@pytest.mark.parametrize(
    ("release", "binds"), [("8.3.RC1", True), ("9.0.0", False), ("10.1", False), (None, False), ("", False)]
)
def test_an_unknown_release_counts_as_the_newest(release, binds):
    assert Limit("a rule", before="9.0").binds(Target(cann=release)) is binds


def test_the_models_of_a_chip_are_told_apart():
    names = ("Ascend950PR_9599", "Ascend950DT_9581", "Ascend910_9599")
    assert [model_called(name) for name in names] == ["950PR", "950DT", None]
    assert {chip_called(name) for name in names[:2]} == {Target("950PR").family} == {"910D"}


def test_no_case_is_skipped_on_the_cpu_or_an_unknown_chip():
    short = case(SCATTER, {"k": 128})
    assert [bool(skip_reasons(short, Target(chip))) for chip in (None, "Ascend960", "910B")] == [
        False,
        False,
        True,
    ]


def test_only_a_rule_that_cann_does_not_check_stops_a_case():
    in_subgroups = case(SHARE, {"ranks": 4}, {"subgroups": 2})
    assert "subgroups" in why_not_to_try(in_subgroups, D)
    assert why_not_to_try(in_subgroups, Target()) is why_not_to_try(case(SUM, {"m": 9}), D) is None


@pytest.mark.parametrize(("chip", "transposed"), [("910B", {False}), ("910D", {False, True})])
def test_generate_and_hunt_keep_to_the_chip(chip, transposed):
    op = operators()[MATMUL_FIRST]
    assert {cells["is_trans_b"] for cells in generate(op, 12, Scope(1, chips=[chip]))} == transposed
    hunted = islice(drawn_cases(op, RunConfig(SCENES["npu"]), 2, Target(chip), 0), 12)
    assert {each.operator.is_trans_b for each in hunted} == transposed
