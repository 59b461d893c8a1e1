"""The measurement, on matmuls of known designs."""

import numpy as np
import pytest
import torch

from mc2_harness.devices.cpu import Cpu
from mc2_harness.tools.doctor.arithmetic import Arithmetic, conclude, measure
from mc2_harness.tools.doctor.checkup import Checkup, StepResult

matmul = Cpu().matmul
PLAIN = Arithmetic(flushed=[], truncates=False, is_narrow=False, saturates=False)


def flushed(tensor):
    return tensor * (tensor.abs() >= torch.finfo(tensor.dtype).smallest_normal)


def cut_to_fp32(value):
    nearest = np.float32(value)
    return np.nextafter(nearest, np.float32(0)) if abs(float(nearest)) > abs(value) else nearest


def summing(keep, block=1, backwards=False):
    """Adds exact sums of blocks of K to an accumulator. All the elements of these products are equal."""

    def product(left, right):
        sums, total = (left[0].double() * right[:, 0].double()).view(-1, block).sum(1).tolist(), 0.0
        for term in reversed(sums) if backwards else sums:
            total = float(keep(total + term))
        return torch.tensor([[total]], dtype=torch.float64).to(left.dtype)

    return product


def saturating(left, right):
    return torch.nan_to_num(matmul(left, right))


@pytest.mark.parametrize(
    ("design", "differences", "flag"),
    [
        (matmul, {}, "no --arithmetic"),
        (summing(np.float32), {}, "no --arithmetic"),
        (summing(np.float32, block=16, backwards=True), {}, "no --arithmetic"),
        (summing(cut_to_fp32), {"truncates": True}, "--arithmetic truncate"),
        (summing(cut_to_fp32, block=128), {"truncates": True}, "--arithmetic truncate"),
        (summing(lambda value: torch.tensor(value).bfloat16()), {"is_narrow": True}, "no --arithmetic"),
        (lambda a, b: matmul(flushed(a), b), {"flushed": ["fp16", "bf16", "fp32"]}, "--arithmetic flush"),
        (lambda a, b: flushed(matmul(a, b)), {"flushed": ["fp16", "bf16", "fp32"]}, "--arithmetic flush"),
        (lambda a, b: matmul(a, flushed(b) if b.dtype == torch.half else b), {"flushed": ["fp16"]}, "flush"),
        (saturating, {"saturates": True}, "no --arithmetic"),
    ],
)
def test_each_design_is_recognised(design, differences, flag):
    found = measure(design)
    assert found == PLAIN._replace(**differences) and flag in str(found)


@pytest.mark.parametrize(
    ("differences", "expects_saturation", "status", "words"),
    [
        ({}, False, "OK", ()),
        ({"saturates": True}, True, "OK", ()),
        ({"saturates": True}, False, "FAIL", ()),
        ({}, True, "FAIL", ()),
        ({"is_narrow": True}, False, "FAIL", ()),
        ({"flushed": ["bf16"], "truncates": True}, False, "WARN", ("flush", "truncate")),
    ],
)
def test_what_the_verdict_does_not_expect_is_a_problem(
    tmp_path, differences, expects_saturation, status, words
):
    checkup = Checkup(None, tmp_path, (), None)
    checkup.known.steps["arithmetic"] = StepResult("arithmetic", has_finished=True)
    conclude(checkup, PLAIN._replace(**differences), expects_saturation)
    assert (checkup.step.status, checkup.known.arithmetic) == (status, words)
