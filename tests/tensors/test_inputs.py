import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mc2_harness.tensors.alterations import narrowed
from mc2_harness.tensors.formats import BF16, E2M1, E8M0, FP16, FP32, INT4
from mc2_harness.tensors.probe import Recipe, probe_inputs
from mc2_harness.tensors.random_inputs import Seeds, random_inputs
from mc2_harness.tensors.specs import Role, TensorSpec, spread, with_factors


def by_name(*specs):
    return {spec.name: spec for spec in specs}


def product_of(k, number_format, transposed=False):
    return by_name(
        TensorSpec("x1", Role.LEFT, (9, k), number_format),
        TensorSpec("x2", Role.RIGHT, (k, 11), number_format, transposed=transposed, weight=True),
    )


def test_ranks_get_different_data_unless_the_weights_are_to_be_equal():
    specs = product_of(32, FP16)
    first, again, second = (random_inputs(specs, Seeds(7, 0, rank)) for rank in (0, 0, 1))
    shared = random_inputs(specs, Seeds(7, 0, 1, weight_same=True))
    assert all(torch.equal(first[name], again[name]) for name in specs)
    assert not any(torch.equal(first[name], second[name]) for name in specs)
    assert torch.equal(first["x2"], shared["x2"])
    assert not torch.equal(first["x1"], shared["x1"])


def test_values_fill_their_range():
    spec = TensorSpec("x", Role.DATA, (300, 300), FP32, (2, 5))
    values = random_inputs(by_name(spec), Seeds(1, 0, 0))["x"]
    assert (float(values.min()), float(values.max())) == pytest.approx((2, 5), abs=0.001)


@pytest.mark.parametrize(("rank", "value"), [(0, math.inf), (1, -math.inf), (2, math.inf)])
def test_even_and_odd_ranks_get_their_own_infinity(rank, value):
    spec = TensorSpec("x", Role.DATA, (50, 50), FP16, (math.inf, -math.inf))
    values = random_inputs(by_name(spec), Seeds(1, 0, rank))["x"]
    assert 1 <= int((values == value).sum()) == int((values.abs() > 1).sum()) <= 10


def test_mx_data_and_scales_give_back_the_range():
    weight = TensorSpec("x2", Role.RIGHT, (70, 6), E2M1, (100, 200), transposed=True)
    scale = TensorSpec("s", Role.SCALE, (4, 6), E8M0, transposed=True, applies_to="x2", block=(32, 1))
    inputs = random_inputs(by_name(weight, scale), Seeds(1, 0, 0))
    values = inputs["x2"] * spread(inputs["s"], scale.block, weight.shape)
    assert set(values.flatten().tolist()) == {96, 128, 192}
    assert scale.view(scale.store(inputs["s"])).shape == (2, 6, 2)


@settings(max_examples=60)
@given(
    st.integers(1, 3000), st.sampled_from([FP16, BF16, FP32]), st.sampled_from([1, 2, 8, 64]), st.booleans()
)
def test_nothing_rounds_on_the_probe_and_every_k_counts(k, number_format, ranks, transposed):
    specs = product_of(k, number_format, transposed)
    total = torch.zeros(9, 11, dtype=number_format.host)
    exact = total.double()
    for rank in range(ranks):
        inputs = probe_inputs(specs, {"x1": "", "x2": ""}, Seeds(k, 1, rank), ranks, Recipe())
        assert inputs["x1"].all()
        assert inputs["x2"].all()
        total += (inputs["x1"].float() @ inputs["x2"].float()).to(total.dtype)
        exact += inputs["x1"].double() @ inputs["x2"].double()
    assert torch.equal(total.double(), exact)


@pytest.mark.parametrize("number_format", [FP16, BF16, FP32], ids=lambda each: each.name)
@pytest.mark.parametrize("operand", ["x1", "x2"])
def test_a_narrowed_operand_changes_the_probe(number_format, operand):
    inputs = probe_inputs(product_of(100, number_format), {"x1": "", "x2": ""}, Seeds(1, 1, 0), 2, Recipe())
    lossy = inputs | {operand: narrowed(inputs[operand], min(number_format.mantissa_bits - 1, 11))}
    assert not torch.equal(*(each["x1"].double() @ each["x2"].double() for each in (inputs, lossy)))


def test_pairs_cancel_across_groups_of_scales_and_offsets():
    scale = TensorSpec("scale", Role.SCALE, (128, 11), BF16, applies_to="x2", block=(32, 1))
    offset = replace(scale, name="offset", role=Role.OFFSET)
    specs = product_of(4096, BF16) | by_name(TensorSpec("x2", Role.RIGHT, (4096, 11), INT4), scale, offset)
    inputs = probe_inputs(specs, {"x1": "", "x2": ""}, Seeds(1, 1, 0), 64, Recipe())
    shift, factor = (spread(inputs[name], (32, 1), (4096, 11)).double() for name in ("offset", "scale"))
    assert (inputs["x1"].double() @ ((inputs["x2"] + shift) * factor)).abs().max() <= 8


@pytest.mark.parametrize("block", [(32, 1), (1, 32), (128, 128), (0, 1), (1, 0), (0, 0), (300, 7)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_each_element_meets_the_factor_of_its_block(block, batch):
    values = torch.ones(*batch, 130, 257).mT
    counts = [-(-length // size) if size else 1 for length, size in zip((257, 130), block, strict=True)]
    factors = torch.arange(2.0, 2 + math.prod(counts)).view(counts)
    for part, own in with_factors(values, factors, block):
        part.mul_(own)
    assert torch.equal(values, spread(factors, block, values.shape).expand_as(values))


def test_narrowing_rounds_ties_to_even_or_truncates():
    values = torch.tensor([1.125, 1.375, -1.375, 1.126, 1.99, 0, math.inf, math.nan])
    for truncate, expected in ((False, [1, 1.5, -1.5, 1.25, 2]), (True, [1, 1.25, -1.25, 1, 1.75])):
        *numbers, last = narrowed(values, 2, truncate).tolist()
        assert numbers == [*expected, 0, math.inf] and math.isnan(last)
