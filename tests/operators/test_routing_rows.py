"""How the routing operators read their cells, form groups, and draw routes and ids."""

import numpy as np
import pytest

from mc2_harness.cases.case import Case
from mc2_harness.cases.columns import ColumnError
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.memory import memory_shortage
from mc2_harness.op_interface.layout import Layout
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.objections import objections
from mc2_harness.op_interface.placement import layout_of, placed, validate
from mc2_harness.scenes.table import SCENES
from op_class.all_to_all_v.routing import ROUTINGS
from op_class.expert_bmm.groups import sizes_of
from op_class.registry import operators
from tests.operators.routing_rows import (
    BATCHED,
    COMBINE,
    DISPATCH,
    EXCHANGE_FIRST,
    FETCH,
    GRADIENT,
    GROUPED,
    MATMUL_FIRST,
    NAMES,
    checked,
)
from tests.points import row_of

SHAPE, DTYPE = "input_tensor_shape", "input_tensor_dtype"
GRID = {"ep_size": 4, "tp_size": 2}
SIZES = {"m": 64, "e": 2, "k": 16, "n": 8, "groups": 2, "entries": 50, "tokens": 40}


def layout(**cells):
    return Layout.of(operators()[DISPATCH].from_row(row_of(operators()[DISPATCH], {"ranks": 8}, **cells)))


def shapes(operator, rank=0):
    return {spec.name: spec.shape for spec in operator.inputs(rank)}


def counts(operator, ranks=None):
    """The send and the receive counts, each by [rank, peer, local expert]."""
    ranks = ranks or range(operator.ranks)
    both = np.array([operator.counts(rank) for rank in ranks])
    return both.reshape(len(ranks), 2, len(ranks), -1).swapaxes(0, 1)


def ids(operator):
    return [
        spec.values
        for rank in range(operator.ranks)
        for spec in operator.inputs(rank)
        if spec.name == "indices"
    ]


def test_ep_groups_are_strided_and_tp_groups_consecutive():
    assert layout(**GRID)[:3] == (8, ((0, 2, 4, 6), (1, 3, 5, 7)), ((0, 1), (2, 3), (4, 5), (6, 7)))
    assert layout(ep_size=4).ep_group(5) == tuple(range(8))


@pytest.mark.parametrize(
    "lists",
    [{"ep_ranks_list": [[7, 6, 5, 4], [2, 0, 3, 1]]}, {"tp_ranks_list": [[4, 0], [3, 7], [1, 5], [6, 2]]}],
)
def test_one_rank_list_in_any_order_gives_the_other(lists):
    assert layout(**GRID, **lists)[:3] == (8, ((0, 1, 2, 3), (4, 5, 6, 7)), ((0, 4), (1, 5), (2, 6), (3, 7)))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"ep_size": 4, "tp_size": 4}, "must be the world size, 8"),
        (GRID | {"ep_ranks_list": [[0, 1, 2, 3], [3, 4, 5, 6]]}, "ep_ranks_list: .* each of 0 to 7 once"),
        (GRID | {"tp_ranks_list": [[0, 1, 2, 3], [4, 5, 6, 7]]}, "tp_ranks_list: expected lists of 2"),
        ({"ep_ranks_list": [[0, 1, 2, 3], [4, 5, 6, 7]]}, "need both ep_size and tp_size"),
    ],
)
def test_groups_that_do_not_fit_are_refused(cells, message):
    with pytest.raises(ColumnError, match=message):
        layout(**cells)


def test_flags_regroup_a_routed_row_but_only_fill_in_a_batched_one():
    routed, batched = checked(DISPATCH, {"ranks": 8}, **GRID), checked(BATCHED, {"ranks": 8})
    assert len(placed(routed, 8, 2, 4).counts(0)[0]) == 2
    assert sizes_of(placed(batched, 8, 2, 4)) == (4, 2)
    assert sizes_of(placed(batched.model_copy(update=dict.fromkeys(GRID)), 8, 2, 4)) == (2, 4)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("op", [DISPATCH, COMBINE])
def test_each_ep_group_receives_what_it_sends(op, routing):
    operator = checked(op, SIZES | {"ranks": 8, "routing": routing}, **GRID, recv_count_zero_rank_list=[5])
    for group in layout_of(operator).ep:
        sent, received = counts(operator, group)
        assert (sent == received.swapaxes(0, 1)).all()
        assert sent.sum() == (4 * 64 if op == DISPATCH else 64)
    assert not any(operator.counts(5)[1])


def test_the_default_routing_balances_the_experts_and_follows_the_seed():
    first, again, other = (
        counts(checked(DISPATCH, SIZES | {"ranks": 4}, seed=seed))[0] for seed in (1, 1, 2)
    )
    assert (first.sum((1, 2)) == 64).all() and (first.sum(0) == 32).all() and first.min() >= 1
    assert (first == again).all() and (first != other).any()


def test_by_default_each_rank_sends_home_equal_shares_of_a_global_row_count():
    sent = counts(checked(COMBINE, SIZES | {"ranks": 4}, seed=3))[0].sum(2)
    assert (sent == sent[:, :1]).all() and sent.min() >= 1 and (sent.sum(0) == 16).all()
    assert len(set(sent[:, 0])) > 1


@pytest.mark.parametrize(("op", "side"), [(DISPATCH, 1), (COMBINE, 0)])
def test_each_routing_loads_the_experts_as_it_says(op, side):
    point = SIZES | {"ranks": 4, "m": 1024}
    load = {name: counts(checked(op, point | {"routing": name}))[side].sum(1) for name in ROUTINGS}
    assert np.ptp(load["even"]) == 0
    assert load["skewed"].max() > load["skewed"].sum() / 2
    assert (load["empty_experts"] == 0).sum() == 4
    assert (load["empty_ranks"].sum(1) == 0).sum() == 2


def test_an_established_row_gives_stored_weights_and_empty_entries():
    row = {
        "case_name": "established",
        SHAPE: "[[256,64],[2,32,64],[8],[8],[],[]]",
        DTYPE: "['fp16','fp16','int32','int32',None,None]",
        "input_tensor_range": "[(-1,1),(-1,1),(0,0),(0,0),[],[]]",
        "output_tensor_shape": "[[256,32],[],[]]",
        "output_tensor_dtype": "['fp16','fp16','fp16']",
        "input_tensor_format": "['ND','ND']",
        "trans_gmm_weight_flag": "true",
        "recv_count_zero_rank_list": "[]",
    }
    operator = placed(operators()[DISPATCH].from_row(Case.of(row)), 4)
    validate(operator)
    assert shapes(operator) == {"gmm_x": (256, 64), "gmm_weight": (2, 64, 32)}


def test_top_k_sizes_the_shared_expert_for_any_number_of_ranks():
    rows = [shapes(checked(COMBINE, SIZES | {"ranks": ranks, "shared": True}))["mm_x"][0] for ranks in (2, 8)]
    assert rows == [8, 2]


def test_a_rank_has_its_share_of_the_grouped_k_and_bias():
    operator = checked(
        GROUPED, SIZES | {"ranks": 4, "split_item": 3, "bias": True}, bias_range=[(0, 8), (-4, 4)]
    )
    assert shapes(operator) == {
        "x1_0": (96, 4),
        "x2_0": (4, 8),
        "x2_1": (4, 8),
        "bias_0": (8,),
        "bias_1": (8,),
    }
    assert [spec.range for spec in operator.tensors("bias")] == [(0, 2), (-1, 1)]


def test_is_trans_leaves_the_cell_logical():
    x2 = checked(BATCHED, SIZES | {"ranks": 4, "transposed": True}).x2
    assert (x2.shape, x2.stored_shape) == ((2, 32, 8), (2, 8, 32))


def test_each_id_pattern_is_what_it_says():
    def drawn(pattern):
        return np.concatenate(ids(checked(FETCH, SIZES | {"ranks": 4, "ids": pattern})))

    assert len(set(drawn("uniform"))) > 80 and len(set(drawn("repeated"))) <= 41
    assert np.bincount(drawn("hot")).max() > 100
    assert set(drawn("edges")) == {0, 49, 50, 99, 100, 149, 150, 199}
    assert len(set(drawn("one_owner") // 50)) == 1
    assert {200, 2**31 - 1} < set(drawn("beyond"))
    assert [len(own) for own in ids(checked(GRADIENT, SIZES | {"idle_rank": True}))] == [0, 40]


@pytest.mark.parametrize(
    ("op", "point", "cells", "message"),
    [
        (
            DISPATCH,
            {},
            {SHAPE: [[8, 16], [2, 8, 16]]},
            "H=16 but .* H=8. Is trans_gmm_weight_flag meant to be 1",
        ),
        (DISPATCH, {}, {SHAPE: [[8, 16], [16, 8]]}, r"gmm_weight has 2 axes, expected \[e,H,N\]"),
        (DISPATCH, {}, {SHAPE: [[8, 16], [0, 16, 8]]}, "gmm_weight has no experts"),
        (DISPATCH, {"shared": True}, {SHAPE: [[8, 16], [2, 16, 8]]}, "is entry 6, but the list has 2"),
        (DISPATCH, {}, {DTYPE: ["fp16", "bf16"]}, "gmm_x is fp16 but gmm_weight is bf16"),
        (DISPATCH, {}, {"output_tensor_dtype": ["bf16"]}, "outputs have the dtype of gmm_x, fp16"),
        (DISPATCH, {}, {"recv_count_zero_rank_list": [2]}, "there is no rank 2 among 2"),
        (COMBINE, {}, {"recv_count_zero_rank_list": [0, 1]}, r"one of the ranks \[0, 1\] must receive"),
        (DISPATCH, {"e": 10**9}, {}, "too many to route"),
        (COMBINE, {"m": 2**63}, {}, "too many to route"),
        (FETCH, {"tokens": 10**12}, {}, "too many to draw"),
        (COMBINE, {"m": 65}, {}, "A=65 .* must be a multiple of 2"),
        (COMBINE, {"m": 8, "ranks": 4}, {}, "must be at least 16"),
        (GROUPED, {"k": 15}, {}, "K=15 is global, and does not divide by 2 ranks"),
        (GROUPED, {}, {"x2_shape": [[16, 8], [32, 8]]}, "in group 2, x1 has K=16 but x2 has K=32"),
        (GROUPED, {}, {"split_item": 2}, "every group needs the same N"),
        (GROUPED, {}, {"split_item": 1}, "found 2 shapes, expected 1 with split_item 1"),
        (GROUPED, {}, {"group_list": [64, 96]}, "group_list: must be empty with split_item 0"),
        (GROUPED, {"split_item": 3}, {"group_list": [64, 32]}, "2 running totals that end at the 96 rows"),
        (GROUPED, {"bias": True}, {"bias_shape": [[8]]}, r"bias_shape: expected \[\[8\], \[7\]\]"),
        (GROUPED, {"bias": True}, {"bias_range": None}, "bias_range: found no entry"),
        (BATCHED, {}, {"tp_size": None}, "tp_size: give ep_size and tp_size, or --ep and --tp"),
        (BATCHED, {"ranks": 4}, {"shard_type": 1}, "x1 makes H=16, but x2 has H=32"),
        (BATCHED, {}, {SHAPE: [[6, 8, 16], [2, 16, 8]]}, "E=6, but 2 EP ranks with 2 experts each have 4"),
        (BATCHED, {"bias_axes": 2}, {SHAPE: [[4, 8, 16], [2, 16, 8], [8]]}, r"expected \[2, 8\] or"),
        (MATMUL_FIRST, {"n": 9}, {}, "N=9 does not divide by 2 ranks"),
        (MATMUL_FIRST, {"bias": True}, {DTYPE: ["fp16", "fp16", "bf16"]}, "expected fp16 or fp32"),
        (EXCHANGE_FIRST, {"m": 9}, {}, "M=9 does not divide by 2 ranks"),
        (EXCHANGE_FIRST, {}, {SHAPE: [[8, 16], [16, 8]]}, "x2 needs K=32, not 16"),
        (FETCH, {}, {DTYPE: ["bf16", "int64"]}, "the ids are int64, expected int32"),
        (FETCH, {"entries": 2**30}, {}, "int32 cannot number"),
        (FETCH, {}, {"indices": [[1]]}, "one list for each of 2 ranks"),
        (FETCH, {}, {"idle_rank_list": [2]}, "there is no rank 2 among 2"),
        (GRADIENT, {}, {"num_max_tokens_per_rank": 39}, "found 39, expected at least 40"),
        (GRADIENT, {}, {"indices": [[1], [100]]}, "an id beyond it has no defined gradient"),
        (GRADIENT, {}, {SHAPE: [[50, 128], [40], [40, 256]]}, r"expected \[40, 128\]"),
    ],
)
def test_a_wrong_row_says_what_to_change(op, point, cells, message):
    with pytest.raises(ColumnError, match=message):
        checked(op, SIZES | point, **cells)


@pytest.mark.parametrize(
    ("op", "point", "cells", "warning"),
    [
        (DISPATCH, {"ranks": 16, "e": 17}, {}, "at most 256 experts"),
        (COMBINE, {"shared": True}, {"top_k": 1}, "is 2 to 8"),
        (DISPATCH, {"m": 0}, {}, "every rank sends or receives"),
        (GROUPED, {"dtype": "bf16", "bias": True}, {"bias_dtype": ["bf16"]}, "the bias is fp32 for bf16"),
        (BATCHED, {}, {}, "powers of two from 2 to 32"),
        (BATCHED, {"ranks": 4}, {"need_activation_feature": 1}, "needs an act_type"),
        (
            BATCHED,
            {"ranks": 4},
            dict.fromkeys(["ep_ranks_list", "tp_ranks_list"], "[[0,1],[2,3]]"),
            "host the same experts",
        ),
        (FETCH, {"hidden": 200}, {}, "not a multiple of 128"),
    ],
)
def test_a_row_outside_the_documented_limits_draws_a_warning(op, point, cells, warning):
    assert warning in "\n".join(objections(checked(op, SIZES | point, **cells), Target()))


@pytest.mark.parametrize("name", NAMES)
def test_an_unchecked_row_can_be_planned_whatever_its_shapes(name):
    """DFX scenes skip `check`."""
    op = operators()[name]
    columns = [column for column in (SHAPE, "x1_shape", "x2_shape") if column in op.model_fields]
    odd_shapes = [[], [0], [4], [4, 0], [4, 4, 4], [4, 4, 4, 4]]
    rows = [row_of(op, example) for example in op.illegal]
    rows += [
        row_of(op, op.examples[0], **{column: [shape] * 6}) for column in columns for shape in odd_shapes
    ]
    for row in rows:
        assert memory_shortage(placed(op.from_row(row), 4), RunConfig(SCENES["dfx"]), False, 1 << 40) is None
