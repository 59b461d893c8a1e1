"""MegaMoe's golden against a hand-made example, and the faults that it must see in every mode."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mc2_harness import ColumnError
from mc2_harness.devices.kernels import KernelSource
from mc2_harness.golden.quantising import there_and_back
from mc2_harness.tensors.alterations import narrowed
from mc2_harness.tensors.formats import E2M1, E4M3, E5M2, INT8
from mc2_harness.verdict.calls import Method, call_for_verdict
from mc2_harness.verdict.earlier_outputs import EarlierOutputs
from mc2_harness.verdict.judge import judge
from op_class.mega_moe.activations import activate
from op_class.mega_moe.modes import MODES
from tests.operators.routing_rows import checked
from tests.operators.thread_ranks import on_ranks

SMALL = {"m": 12, "e": 2, "top_k": 2, "hidden": 64, "intermediate": 32}
# The noisiest way back too.
EVERY_MODE = [{"mode": mode} for mode in MODES] + [{"mode": "mx_e5m2", "combine_dtype": "fp8_e5m2"}]


def mega_moe(point, **cells):
    return checked("aclnnMegaMoe", SMALL | point, **cells)


def verdict(operator, wrapper):
    """`wrapper(call, rank, x, ids, weights, l1, l2, buffer, **keywords)` stands for the kernel."""

    def run(case):
        real = case.device.find_kernel("mega_moe")
        replaced = {"mega_moe": lambda *args, **keywords: wrapper(real, case.group.rank, *args, **keywords)}
        kernels = KernelSource(case.device, replaced)
        case.rank = replace(case.rank, kernels=kernels, earlier_outputs=EarlierOutputs())
        calls = call_for_verdict(case, Method.FULL)
        return judge(case, calls)

    return on_ranks(operator, run)[0]


def right(call, rank, *args, **keywords):
    return call(*args, **keywords)


def with_another_experts_weights(call, rank, x, ids, weights, l1, l2, buffer, **keywords):
    """Of the second matmul only, and on one rank. The scales stay."""
    if rank == 1:
        l2 = [l2[0][[1, *range(1, len(l2[0]))]]] if l2[0].ndim == 3 else [l2[1], *l2[1:]]
    return call(x, ids, weights, l1, l2, buffer, **keywords)


def dropping_a_token(call, rank, x, ids, weights, *args, **keywords):
    """The counts stay right, so only y can show it."""
    weights = weights.clone()
    weights[236] *= rank != 1
    return call(x, ids, weights, *args, **keywords)


def test_the_golden_of_a_hand_made_case(tmp_path):
    """Expert e gates (e + 1) * x[1] with 20 * x[0], and multiplies the result by [1, -1]."""
    np.save(tmp_path / "ids.npy", [[0, 1], [1, 0]])
    point = {"m": 1, "e": 1, "top_k": 2, "hidden": 2, "intermediate": 1}
    operator = mega_moe(point, routing_file=str(tmp_path / "ids.npy"))

    def run(case):
        rank = case.group.rank
        given = {
            "x": [[1 + rank, 3]],
            "l1": [[[20, 0], [0, 1 + rank]]],
            "l2": [[[1, -1]]],
            "topk_weights": [[0.5, 0.25]],
        }
        inputs = case.random_inputs()
        inputs |= {name: torch.tensor(values).to(inputs[name].dtype) for name, values in given.items()}
        truth, upload = case.truth(inputs), case.upload(inputs)
        ys = truth["y"].data, case.cascade(upload)["y"].data, case.fused(upload)["y"]
        return [y.float().round(decimals=3).tolist() for y in ys], truth["expert_token_nums"].data.tolist()

    first, second = 20 * 3 * (0.5 * 1 + 0.25 * 2), 40 * 3 * (0.5 * 2 + 0.25 * 1)
    assert on_ranks(operator, run) == [([[[y, -y]]] * 3, [2]) for y in (first, second)]


@pytest.mark.parametrize(
    ("name", "parameters", "expected"),
    [
        ("swiglu", {}, 2 * 0.880797 * -2),
        ("swiglustep", {}, 2 * -2),
        ("swigluoai", {}, 2 * 0.967829 * (-2 + 1)),
        ("swigluoai", {"alpha": 0.5, "beta": 3}, 2 * 0.731059 * (-2 + 3)),
        ("situglu", {}, 0.995055 * 0.952574 * -4),
        ("situglu", {"beta": 3, "linear_beta": 2}, 3 * 0.761594 * 0.952574 * 2 * -0.964028),
    ],
)
def test_each_activation_of_a_gate_of_3_and_minus_4_under_a_clamp_of_2(name, parameters, expected):
    assert activate(torch.tensor([[3.0, -4.0]]), name, 2, parameters).item() == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("codes", "values", "expected"),
    [
        (INT8, [127, 2.5, -3.5, 0.4], [127, 2, -4, 0]),
        (E4M3, [500, 17, 19, 2**-10], [448, 16, 20, 0]),
        (E5M2, [1.9, 1.125, -1.375, 0], [1.75, 1, -1.5, 0]),
        (E2M1, [14, 5, 0.5, -1.5], [12, 4, 0, -2]),
    ],
)
def test_quantising_saturates_and_breaks_ties_to_even(codes, values, expected):
    assert there_and_back(torch.tensor([values], dtype=torch.float32), codes).tolist() == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("point", EVERY_MODE, ids=str)
def test_one_expert_with_the_weights_of_another_fails(point):
    operator = mega_moe(point | {"e": 4, "top_k": 8})
    assert verdict(operator, right).status == "PASS"
    assert verdict(operator, with_another_experts_weights).status == "FAIL"


@pytest.mark.slow
@pytest.mark.parametrize("point", EVERY_MODE, ids=str)
def test_one_token_in_a_thousand_that_is_dropped_fails(point):
    result = verdict(mega_moe(point | {"m": 500, "hidden": 32}), dropping_a_token)
    assert (result.status, result.ranks) == ("FAIL", [1])


def test_a_result_that_was_cut_to_fp8_fails_under_the_noise_of_fp8():
    def kernel(call, rank, *args, **keywords):
        y, counts = call(*args, **keywords)
        return narrowed(y, 3), counts

    result = verdict(mega_moe(EVERY_MODE[-1]), kernel)
    assert (result.status, result.fault) == ("FAIL", "low-precision")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("point", "ignored"),
    [
        ({"clamp": 1.5}, "activation_clamp"),
        ({"mode": "a8w8", "masked": True}, "x_active_mask"),
        ({"mode": "mx_e4m3", "activation": "swiglustep", "clamp": 1.5}, "activation"),
        ({"mode": "mx_e5m2", "activation": "swigluoai", "tuned": True}, "activation_params"),
        ({"mode": "mx_a4w4", "activation": "situglu", "tuned": True}, "activation_params"),
        ({"mode": "mx_a8w4", "shared_experts": 2}, "shared"),
    ],
    ids=str,
)
def test_a_kernel_that_ignores_an_option_fails(point, ignored):
    def kernel(call, rank, *args, **keywords):
        return call(
            *args, **{name: value for name, value in keywords.items() if not name.startswith(ignored)}
        )

    assert verdict(mega_moe(point), right).status == "PASS"
    assert verdict(mega_moe(point), kernel).status == "FAIL"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"top_k": 5}, "cannot choose 5 different ids among 4"),
        ({"max_tokens": 11}, "must be m=12 or more"),
        ({"mode": "a8w8", "data": "edges"}, "rows of zeros"),
        ({"mode": "a8w4", "hidden": 66}, "multiple of 8"),
        ({"tuned": True}, "swiglu has no parameters"),
        ({"listed": True}, "one form only"),
        ({"e": 0}, "1 or more"),
    ],
)
def test_a_row_that_makes_no_sense_is_refused(cells, message):
    with pytest.raises(ColumnError, match=message):
        mega_moe({}, **cells)
