"""Tiny cases worked out on paper. The truth, the cascade and the cpu kernel must each give these numbers."""

from dataclasses import dataclass, field

import pytest
import torch

from mc2_harness.golden.views import Chosen, Projection, Sample
from mc2_harness.op_interface.placement import validate
from op_class.parts.modes import Mode
from op_class.parts.scaling import pack_sizes
from tests.operators.quant_rows import (
    BATCH,
    E4M3,
    GATHER,
    PLAIN_V2,
    SCATTER,
    SHARE,
    SUM,
    V1,
    V2,
    V3,
    V4,
    WEIGHT,
    operator_at,
)
from tests.operators.thread_ranks import on_ranks


@dataclass
class Worked:
    """Inputs and outputs are pairs: rank 0's, then rank 1's."""

    op: str
    point: dict
    inputs: dict
    output: tuple
    cells: dict = field(default_factory=dict)
    after_loss: tuple | None = None


def both(values):
    return values, values


# x1 @ x2 is [7, 10] on rank 0 and [5, 2] on rank 1.
TINY = {"m": 1, "k": 2, "n": 2}
X = {"x1": ([[1, 2]], [[3, -1]]), "x2": ([[1, 2], [3, 4]], [[2, 0], [1, -2]]), "bias": ([1, -1], [2, 0])}
X3 = {"x3": ([[10, 20]], [[100, 200]])}
SCALES = {"dequant_scale": ([2, 0.5], [1, 4]), "pertoken_scale": ([3], [0.5])}
BOTH_ROWS = {"x1": both([[1, 2], [3, -1]])}
# The product of rank 0's scales loses its 2^-11.
PER_TENSOR = {"x1scale": ([1 + 2**-11], [4]), "x2scale": ([1], [0.5])}
FP8_PER_TENSOR = Mode.of(dtype=E4M3, out="fp32", per_tensor=True, bias=True)
INT8_PER_TOKEN = Mode.of(dtype="int8", out="fp16", scale="fp32", pertoken=True, bias=True, transposed=True)
PER_TOKEN = {"x1scale": ([[3]], [[0.5]]), "x2scale": ([[2, 0.5]], [[1, 4]])}
BATCHES = {
    "x1": ([[[1]], [[2]]], [[[3]], [[4]]]),
    "x2": both([[5]]),
    "bias": both([1]),
    "dequant_scale": both([2]),
    "pertoken_scale": ([1, 2], [3, 4]),
}
BATCH_POINT = {"b": 2, "bias": True, "pertoken": "flat"}

WORKED = {
    "x3_on_every_rank": Worked(PLAIN_V2, TINY | {"bias": True}, X | X3, both([[125, 231]])),
    "packed_scale": Worked(V1, TINY | {"bias": True}, X | SCALES, both([[23, 12.5]])),
    "bias_scales_then_x3": Worked(
        V2, TINY | {"bias": True, "x3": True}, X | X3 | SCALES, both([[161.5, 237.5]])
    ),
    # The terms become [12, 7] and [1, 2]; their sum becomes 6.5 and 4.5, which round to even.
    "int8_communication": Worked(
        V3,
        TINY | {"bias": True},
        X | SCALES | {"commquant_scale1": both([4, 2]), "commquant_scale2": both([8, 4])},
        both([[51.5, 17.5]]),
        after_loss=both([[48, 16]]),
    ),
    # 7 becomes 320/44.8 and 2 becomes 176/89.6. Both sums then round to their tile's peak.
    "fp8_communication": Worked(
        V4,
        TINY
        | {
            "mode": Mode.of(dtype=E4M3, out="fp32", per_tile=True, scale="fp32", form="tensor", pertoken=True)
        },
        X | {"dequant_scale": both([1]), "pertoken_scale": both([1])},
        both([[12, 12]]),
        after_loss=both([[85 / 7, 85 / 7]]),
    ),
    "per_block": Worked(
        V4,
        TINY | {"mode": Mode.of(dtype="hif8", out="fp16", blocking="per_block", transposed=True)},
        X | {"pertoken_scale": both([[1, 2]]), "dequant_scale": both([[1, 2], [4, 8]])},
        both([[47, 164]]),
        {"group_size": pack_sizes((1, 1, 1)), "pertoken_scale_shape": [1, 2], "dequant_scale_shape": [2, 2]},
    ),
    # Batch 0 is 32 * 2 * 1 + 8 * 4 * 8 + 1 on each rank. Batch 1 has twice the values and the same scales.
    "mx_with_a_short_block": Worked(
        V4,
        {
            "batch": 2,
            "k": 40,
            "mode": Mode.of(dtype=E4M3, out="fp32", blocking="mx", transposed=True, bias=True),
        },
        {
            "x1": both([[[1] * 40], [[2] * 40]]),
            "x2": both([[1]] * 40),
            "bias": both([1]),
            "pertoken_scale": both([[2, 4]]),
            "dequant_scale": both([[1], [8]]),
        },
        both([[[642]], [[1282]]]),
    ),
    # The weights become [[4, 2], [3, 3]] and [[6, 0], [1, 0]].
    "offset_then_scale": Worked(
        WEIGHT,
        TINY | {"bias": True, "mode": Mode.of(dtype2="int8", group=1, offset=True, transposed=True)},
        X | {"antiquant_scale": both([[2, 1], [1, 0.5]]), "antiquant_offset": both([[1, 0], [0, 2]])},
        both([[30, 7]]),
        {"quant_mode": "a16w4"},
    ),
    "gather_under_own_scale": Worked(
        GATHER, TINY | {"mode": FP8_PER_TENSOR}, X | PER_TENSOR, ([[8, 9], [1, 1]], [[12, -8], [14, 4]])
    ),
    "gather_row_scales": Worked(
        GATHER,
        TINY | {"mode": INT8_PER_TOKEN},
        X | PER_TOKEN,
        ([[42, 15], [0, 0.5]], [[12, -48], [2.5, 4]]),
        {"is_bias": False},
    ),
    "gather_block_scales": Worked(
        GATHER,
        TINY | {"mode": Mode.of(dtype=E4M3, out="bf16", blocking="per_block")},
        X | {"x1scale": ([[2]], [[3]]), "x2scale": ([[1]], [[0.5]])},
        ([[14, 20], [0, 6]], [[4, -4], [7.5, 3]]),
    ),
    "scatter_bias_before_one_scale": Worked(
        SCATTER, TINY | {"m": 2, "mode": FP8_PER_TENSOR}, X | BOTH_ROWS | PER_TENSOR, ([[20, 1]], [[15, 5]])
    ),
    "scatter_bias_after_column_scales": Worked(
        SCATTER,
        TINY | {"m": 2, "mode": INT8_PER_TOKEN},
        X | BOTH_ROWS | PER_TOKEN | {"x1scale": both([[1], [2]])},
        ([[21, -12]], [[13, 17]]),
    ),
    "gather_batches": Worked(BATCH, BATCH_POINT, BATCHES, both([[[12]], [[44]], [[96]], [[168]]])),
    "gather_sequences": Worked(
        BATCH, BATCH_POINT | {"gather_axis": 1}, BATCHES, both([[[12], [96]], [[44], [168]]])
    ),
    "sum_of_groups": Worked(
        SUM,
        {"h": 130},
        {"x": ([[1] * 130], [[-3] * 130]), "scales": ([[2, 5]], [[1, 0.5]])},
        both([[-1] * 128 + [3.5] * 2]),
    ),
    "share_of_mx_batches": Worked(
        SHARE,
        {"batch": 2, "m": 1, "h": 64, "mode": Mode.of(dtype=E4M3, mx=True)},
        {"x": both([[[1] * 64], [[3] * 64]]), "scales": ([[[1, 2]], [[4, 8]]], [[[1, 1]], [[1, 1]]])},
        ([[2] * 32 + [3] * 32], [[15] * 32 + [27] * 32]),
    ),
}


def inputs_of(worked, case):
    return {
        name: torch.tensor(worked.inputs[name][case.group.rank], dtype=spec.format.host).view(spec.shape)
        for name, spec in case.specs.items()
    }


@pytest.mark.parametrize("way", ["truth", "cascade", "fused"])
@pytest.mark.parametrize("name", WORKED)
def test_the_numbers_worked_out_on_paper(name, way):
    worked = WORKED[name]
    operator = operator_at(worked.op, worked.point, **worked.cells)
    validate(operator)

    def output(case):
        inputs = inputs_of(worked, case)
        return getattr(case, way)(inputs if way == "truth" else case.upload(inputs))["output"].data.double()

    expected = worked.output if way == "truth" else worked.after_loss or worked.output
    for actual, own in zip(on_ranks(operator, output), expected, strict=True):
        torch.testing.assert_close(actual, torch.tensor(own, dtype=torch.float64), rtol=1e-6, atol=0)


def test_the_other_readings_move_the_bias_and_keep_the_whole_scale():
    worked = WORKED["scatter_bias_before_one_scale"]
    found = [
        (fault, on_ranks(other, lambda case: case.truth(inputs_of(worked, case))["output"].data)[0].tolist())
        for fault, other in operator_at(worked.op, worked.point).other_readings()
    ]
    assert found == [
        ("scale", [[20 + 8 / 2048, 1 + 9 / 2048]]),
        ("bias", [[18, 1]]),
        ("bias", [[18 + 7 / 2048, 1 + 10 / 2048]]),
    ]


@pytest.mark.parametrize("scale", ["fp32", "bf16"])
def test_calibrated_scales_are_shared_and_tight_and_never_clip(scale):
    mode = Mode.of(dtype="int8", scale=scale, pertoken=True, commquant=True)
    operator = operator_at(V3, {"m": 5, "k": 64, "n": 300, "mode": mode})

    def observed(case):
        x = case.random_inputs()
        term = x["x1"].double() @ x["x2"].double() * x["dequant_scale"] * x["pertoken_scale"][:, None]
        return term, x["commquant_scale1"], x["commquant_scale2"]

    terms, first, second = (
        torch.stack(each).double() for each in zip(*on_ranks(operator, observed), strict=True)
    )
    assert first[0].equal(first[1]) and second[0].equal(second[1])
    peaks = (terms / first[0]).abs().amax((0, 1))
    assert peaks.min() > 123 and peaks.max() < 127
    peaks = ((terms / first[0]).round().sum(0) * first[0] / second[0]).abs().amax(0)
    assert peaks.min() > 110 and peaks.max() < 127


@pytest.mark.parametrize(
    "view", [Sample(5), Chosen([3, 128, 129]), Projection()], ids=lambda v: type(v).__name__
)
@pytest.mark.parametrize(
    ("op", "mode"),
    [
        (V3, Mode.of(dtype="int8", scale="fp32", pertoken=True, commquant=True)),
        (V4, Mode.of(dtype=E4M3, out="fp32", scale="uint64", form="tensor", bias=True)),
        (V4, Mode.of(dtype=E4M3, out="fp32", blocking="per_block")),
        (V4, Mode.of(dtype="fp4_e2m1", out="bf16", blocking="mx", transposed=True, bias=True)),
        (WEIGHT, Mode.of(dtype2="int8", group=96, offset=True, transposed=True)),
    ],
)
def test_the_truth_in_a_view_is_the_view_of_the_truth(op, mode, view):
    """The sizes make several pieces of both operands, whose edges fall inside blocks."""
    operator = operator_at(
        op, {"batch": 2, "m": 130, "k": 1100, "n": 260, "x3": True, "bias": True, "mode": mode}
    )

    def truths(case):
        inputs = case.random_inputs()
        return [case.truth(inputs, with_noise=False), case.truth(inputs, view, with_noise=False)]

    whole, viewed = (each["output"] for each in on_ranks(operator, truths)[0])
    assert viewed.shape == whole.shape == (2, 130, 260)
    torch.testing.assert_close(
        viewed.data, view(whole.data), rtol=0, atol=1e-12 * float(viewed.data.abs().max())
    )
