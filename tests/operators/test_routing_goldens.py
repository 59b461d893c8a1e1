"""Tiny cases worked out on paper. The truth, the cascade and the cpu kernel must each give these numbers."""

import pytest
import torch

from mc2_harness.golden.small_ops import ACTIVATIONS
from mc2_harness.golden.views import Chosen, Projection, Sample
from mc2_harness.op_interface.tracing import traits_of
from tests.operators.routing_rows import (
    BATCHED,
    COMBINE,
    DISPATCH,
    EXCHANGE_FIRST,
    FETCH,
    GRADIENT,
    GROUPED,
    MATMUL_FIRST,
    checked,
)
from tests.operators.thread_ranks import on_ranks

# Rank 0 routes [2, 1, 1, 1] tokens to the four experts, and rank 1 routes [1, 2, 1, 1].
EVEN = {"e": 2, "routing": "even"}
HELD = [1, 2, 3, 4, 5], [10, 20, 30, 40, 50]
HOSTED = [1, 2, 10, 3, 20, 30], [4, 40, 5, 50]
EXPERTS = {"gmm_weight": ([1, 2], [3, -1])}
# x1 @ x2 is [7, 10] on rank 0 and [5, 2] on rank 1.
PRODUCT = {"x1": ([1, 2], [3, -1]), "x2": ([1, 2, 3, 4], [2, 0, 1, -2]), "bias": ([1, -1], [2, 0])}
GROUPS = {"x2_0": ([2], [3]), "x2_1": ([-1], [5]), "bias_0": ([1], [2]), "bias_1": ([0], [100])}
TOKENS = {"x1": ([1, 2], [11, 12], [21, 22], [31, 32])}
TABLE = {"storage": ([10, 11, 12, 13], [14, 15, 16, 17])}
SHARD = {"entries": 4, "hidden": 1}

# The operator, its point and other cells; then each rank's inputs and outputs, flattened.
WORKED = {
    "tokens_to_experts": (
        (DISPATCH, EVEN | {"m": 5, "permute_out": True, "shared": True}, {}),
        EXPERTS | {"gmm_x": HELD, "mm_x": ([1, 2], [3, 4]), "mm_weight": ([5], [6])},
        {
            "out": ([1, 2, 10, 6, 40, 60], [12, 120, -5, -50]),
            "mm_out": ([5, 10], [18, 24]),
            "permute_out": HOSTED,
        },
    ),
    "tokens_home": (
        (COMBINE, EVEN | {"m": 10}, {}),
        EXPERTS | {"gmm_x": HOSTED},
        {"out": ([1, 2, 6, 12, -5], [10, 40, 60, 120, -50])},
    ),
    "each_ep_group_by_itself": (
        (DISPATCH, {"ranks": 4, "m": 2, "routing": "even"}, {"ep_size": 2, "tp_size": 2}),
        {"gmm_x": ([1, 2], [3, 4], [5, 6], [7, 8]), "gmm_weight": ([1], [10], [-1], [-10])},
        {"out": ([1, 5], [30, 70], [-2, -6], [-40, -80])},
    ),
    "one_output_per_group": (
        (GROUPED, {"groups": 2, "m": 2, "k": 2, "bias": True}, {}),
        GROUPS | {"x1_0": ([1, 2], [4, 5]), "x1_1": ([3], [6])},
        {"output_0": ([17, 22],) * 2, "output_1": ([127],) * 2},
    ),
    "groups_cut_and_stacked": (
        (GROUPED, {"groups": 2, "m": 2, "k": 2, "bias": True, "split_item": 3}, {}),
        GROUPS | {"x1_0": ([1, 2, 3], [4, 5, 6])},
        {"output": ([17, 22, 127],) * 2},
    ),
    "hidden_sharded": (
        (
            BATCHED,
            {"ranks": 4, "bias_axes": 2, "activation": "relu", "feature": True, "gather_out": True},
            {},
        ),
        TOKENS | {"x2": ([1, -1], [2, -1], [3, -1], [4, -1]), "bias": ([1],) * 4},
        {
            "output": ([0, 0], [0, 12], [0, 35], [0, 57]),
            "gather_out": ([1, 11, 21, 31], [1, 11, 21, 31], [2, 12, 22, 32], [2, 12, 22, 32]),
            "bmm_out": ([-9, -9], [-8, 12], [-5, 35], [-3, 57]),
        },
    ),
    "tokens_sharded_over_consecutive_ep_groups": (
        (BATCHED, {"ranks": 4, "shard_type": 1}, {"ep_ranks_list": [[3, 2], [1, 0]]}),
        TOKENS | {"x2": ([1], [1], [2], [-1])},
        {"output": ([1, 21, 11, 31], [2, 22, 12, 32], [2, 42, 22, 62], [-2, -22, -12, -32])},
    ),
    "column_blocks": (
        (MATMUL_FIRST, {"k": 2, "n": 2, "bias": True}, {}),
        PRODUCT,
        {"output": ([8, 7], [9, 2])},
    ),
    "row_blocks_side_by_side": (
        (EXCHANGE_FIRST, {"m": 2, "n": 2, "bias": True, "transposed": True}, {}),
        PRODUCT,
        {"output": ([11, 13], [5, 2]), "all_to_all_out": ([1, 3], [2, -1])},
    ),
    "fetch_with_an_id_beyond_the_table": (
        (FETCH, SHARD, {"indices": [[5, 8, 1, 5], [3, 4]]}),
        TABLE,
        {"fetched": ([15, 0, 11, 15], [13, 14])},
    ),
    "gradient_of_repeated_ids": (
        (GRADIENT, SHARD, {"indices": [[5, 1, 5], [1, 6]]}),
        TABLE | {"grad_fetched": ([1, 2, 4], [8, 16])},
        {
            "fetched": ([15, 11, 15], [11, 16]),
            "grad_unique": ([10], [5, 16]),
            "unique_local_entry": ([1], [1, 2]),
        },
    ),
    # A bf16 accumulator would stay at 256.
    "gradient_for_one_owner_in_fp32": (
        (GRADIENT, SHARD, {"indices": [[7, 7, 7], []]}),
        TABLE | {"grad_fetched": ([256, 1, 1], [])},
        {"fetched": ([17] * 3, []), "grad_unique": ([], [258]), "unique_local_entry": ([], [3])},
    ),
}


@pytest.mark.parametrize("way", ["truth", "cascade", "fused"])
@pytest.mark.parametrize("name", WORKED)
def test_the_numbers_worked_out_on_paper(name, way):
    (op, point, cells), given, expected = WORKED[name]

    def outputs(case):
        inputs = case.random_inputs()
        for input_name, values in given.items():
            like = inputs[input_name]
            inputs[input_name] = torch.tensor(values[case.group.rank], dtype=like.dtype).view(like.shape)
        found = getattr(case, way)(inputs if way == "truth" else case.upload(inputs))
        return {key: value.data.flatten().tolist() for key, value in found.items() if value is not None}

    by_rank = on_ranks(checked(op, point, **cells), outputs)
    assert {key: tuple(own[key] for own in by_rank) for key in by_rank[0]} == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gelu", [0.841192, -0.045402]),
        ("silu", [0.731059, -0.238406]),
        ("relu", [1, 0]),
        ("fastgelu", [0.845796, -0.064341]),
    ],
)
def test_the_activations_of_1_and_minus_2(name, expected):
    assert ACTIVATIONS[name](torch.tensor([1.0, -2.0])).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "view", [Sample(5), Chosen([3, 11, 20]), Projection()], ids=lambda v: type(v).__name__
)
@pytest.mark.parametrize(
    ("op", "point"),
    [
        (DISPATCH, {"e": 3, "routing": "empty_ranks", "shared": True, "k2": 5, "n2": 9}),
        (COMBINE, {"e": 3, "routing": "empty_experts", "zero_rank": True}),
        (GROUPED, {"groups": 3, "split_item": 1}),
        (BATCHED, {"ranks": 4, "e": 2, "bias_axes": 3}),
        (MATMUL_FIRST, {}),
        (EXCHANGE_FIRST, {"exchanged_out": False}),
    ],
)
def test_the_truth_in_a_view_is_the_view_of_the_truth(op, point, view):
    operator = checked(op, {"m": 12, "k": 10, "n": 26, "transposed": True, "bias": True} | point)
    assert traits_of(operator).linear_in_columns

    def truths(case):
        inputs = case.probe_inputs()
        return case.truth(inputs), case.truth(inputs, view)

    for whole, viewed in on_ranks(operator, truths):
        for name, value in whole.items():
            assert viewed[name].shape == value.shape
            assert viewed[name].data.equal(view(value.data))


def test_an_activation_is_not_linear():
    assert not traits_of(checked(BATCHED, {"ranks": 4, "activation": "relu"})).linear_in_columns
