"""The verdict that holds one output at a time, on cases that are small."""

from dataclasses import replace

import pytest
import torch

from mc2_harness.devices.cpu import Cpu
from mc2_harness.devices.kernels import KernelSource
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.memory import memory_shortage
from mc2_harness.op_interface.points import cells_of, legal, modest_point
from mc2_harness.scenes.table import scene_called
from mc2_harness.verdict.huge import is_huge, judge_huge
from tests.golden import plugin_ops
from tests.golden.verdicts import case_of
from tests.operators.thread_ranks import on_ranks
from tests.tools.subjects import OPERATORS
from tests.verdict.test_calling_patterns import Plain


def huge_verdict(finish):
    def run(case):
        kernels = KernelSource(case.device, vars(plugin_ops) | {"finish": finish})
        case.rank = replace(case.rank, kernels=kernels)
        return judge_huge(case)

    return on_ranks(case_of(Plain, m=600, n=300), run)[0]


def without_last_rows(y):
    y[590:] = 0
    return y


def larger_off_the_probe(y):
    return torch.where(y == y.round(), y, 1.1 * y)


def with_one_wrong_element(y):
    y[77, 123] += 1
    return y


@pytest.mark.parametrize(
    ("finish", "status", "words"),
    [
        (lambda y: y, "PASS", ""),
        (without_last_rows, "FAIL", "on the exact probe, out is wrong in rows 590-599"),
        (with_one_wrong_element, "FAIL", "out is wrong in row 77"),
        (larger_off_the_probe, "FAIL", "on the case's data"),
        (lambda y: y[1:], "FAIL", "out has shape [599, 300]"),
    ],
)
def test_it_passes_only_the_right_kernel(finish, status, words):
    result = huge_verdict(finish)
    assert result.status == status
    assert words in result.message


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(with_one_wrong_element, "not exact on the probe either"), (larger_off_the_probe, "cannot serve")],
)
def test_a_fault_that_the_cascade_shares_is_an_error(monkeypatch, spoil, words):
    matmul = Cpu.matmul
    monkeypatch.setattr(Cpu, "matmul", lambda *arguments: spoil(matmul(*arguments)))
    result = huge_verdict(spoil)
    assert result.status == "ERROR" and words in result.message


def routed(**cells):
    op = OPERATORS["aclnnAlltoAllvGroupedMatMul"]
    point = modest_point(op, 2) | {"m": 133_000, "k": 40, "n": 8192, "routing": "empty_ranks"}
    return legal(op, cells_of(op, point) | cells, 2)


def test_a_row_that_asks_for_more_calls_gets_them():
    assert is_huge(routed())
    assert not is_huge(routed(stress=3))


def test_an_idle_rank_needs_no_memory_for_outputs():
    config = RunConfig(scene_called("npu"), requested_device="cpu", world_size=2)
    assert memory_shortage(routed(), config, False, 32 << 30) is None
    assert "GiB of host memory" in memory_shortage(routed(), config, False, 16 << 30)
