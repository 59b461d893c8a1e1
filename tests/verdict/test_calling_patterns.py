"""Faults that need certain memory, certain calls or certain values."""

from dataclasses import replace
from itertools import cycle
from pathlib import Path
from threading import local

import pytest
import torch

import mc2_harness as mc2
from mc2_harness.devices.kernels import KernelSource
from mc2_harness.engine.config import RunConfig
from mc2_harness.scenes.precision.ranks import check_precision
from mc2_harness.scenes.table import scene_called
from mc2_harness.verdict.earlier_outputs import EarlierOutputs
from mc2_harness.verdict.rank_case import RankCase
from tests.golden import plugin_ops
from tests.golden.plugin_ops import summed, summed_product
from tests.golden.verdicts import case_of, verdict
from tests.operators.thread_ranks import on_ranks

CONFIG = RunConfig(scene=scene_called("npu"))


class Plain(plugin_ops.Summed):
    reach: float = 1

    def inputs(self, rank):
        yield mc2.left("x1", (self.m, self.k), self.dtype, range=(-self.reach, self.reach))
        yield mc2.right("x2", (self.k, self.n), self.dtype)
        yield mc2.addend("bias", (self.n,), self.dtype)

    def golden(self, x, ops):
        return {"out": ops.add(self.summed(x, ops), x.bias)}

    def fused(self, x, kernels, group):
        return {"out": kernels.finish(kernels.summed_product(x.x1, x.x2, group.hcom) + x.bias)}


class Int8(plugin_ops.Summed):
    def inputs(self, rank):
        yield mc2.left("x1", (self.m, self.k), "int8", range=(-140, 127))
        yield mc2.right("x2", (self.k, self.n), "int8", range=(-128, 128))
        yield mc2.factor("scale", (self.n,), "fp32")

    def golden(self, x, ops):
        return {
            "out": ops.all_reduce(ops.quant_matmul(x.x1, x.x2, "bf16", left_scale=None, right_scale=x.scale))
        }

    def fused(self, x, kernels, group):
        return {"out": summed(kernels.dot(x.x1, x.x2) * x.scale, group.hcom).bfloat16()}


def plain(product=summed_product, finish=lambda y: y, reach=1, **point):
    operator = case_of(Plain, **point).model_copy(update={"reach": reach})
    return verdict(operator, summed_product=product, finish=finish)


def test_a_read_past_an_input_shows_even_if_it_is_multiplied_by_zero():
    def product(x1, x2, hcom):
        beyond = x2.as_strided((1,), (1,), x2.storage_offset() + x2.numel())
        return summed_product(x1, x2, hcom) + 0 * beyond

    assert plain(product).fault == "out-of-bounds"


def from_start_of_storage(x1, x2, hcom):
    return summed_product(x1.as_strided(x1.shape, x1.stride(), 0), x2, hcom)


def test_a_kernel_that_ignores_the_storage_offset_is_told_so():
    result = plain(from_start_of_storage)
    assert result.fault == "storage-offset"
    assert "ignores the storage offset" in result.message


def test_the_storage_offset_is_not_blamed_while_plain_tensors_fail_too():
    wrong_on_real_data = plain(from_start_of_storage, lambda y: torch.where(y == y.round(), y, 2 * y))
    assert wrong_on_real_data.status == "FAIL"
    assert wrong_on_real_data.fault != "storage-offset"


def test_a_weight_that_is_cached_on_its_tensor_is_stale_after_a_refill():
    def product(x1, x2, hcom):
        return summed_product(x1, vars(x2).setdefault(f"packed {x2._version}", x2.clone()), hcom)

    result = plain(product)
    assert result.fault == "stale"
    assert "refilled in place, the kernel used the old values of x2" in result.message


def taking_turns(buffers):
    own = local()

    def finish(y):
        return next(vars(own).setdefault("ring", cycle([torch.empty_like(y) for _ in range(buffers)]))).copy_(
            y
        )

    return finish


@pytest.mark.parametrize("period", [2, 3])
def test_a_fault_of_every_few_calls_is_not_blamed_on_earlier_inputs(period):
    calls = local()

    def finish(y):
        calls.count = getattr(calls, "count", 0) + 1
        y[3, 5] += 8 * (calls.count % period == 2 % period)
        return y

    assert plain(finish=finish).fault == "nondeterministic"


def test_two_buffers_that_take_turns_are_aliased():
    assert plain(finish=taking_turns(2)).fault == "aliased"


def test_an_output_is_held_and_checked_across_cases():
    kernels = {"summed_product": summed_product, "finish": taking_turns(4)}

    def two_cases(case):
        rank = replace(
            case.rank, kernels=KernelSource(case.device, kernels), earlier_outputs=EarlierOutputs()
        )
        cases = (
            case.operator.model_copy(update={"case_name": f"seed{seed}", "seed": seed}) for seed in (1, 2)
        )
        return [check_precision(RankCase(each, rank), CONFIG, None)[0] for each in cases]

    first, second = on_ranks(case_of(Plain), two_cases)[0]
    assert (first.status, second.fault) == ("PASS", "aliased")
    assert "out of the earlier case seed1" in second.message


def test_an_output_may_be_a_view_of_an_input():
    class Echo(Plain):
        def golden(self, x, ops):
            return super().golden(x, ops) | {"echo": x.x1}

        def fused(self, x, kernels, group):
            return super().fused(x, kernels, group) | {"echo": x.x1}

    assert verdict(case_of(Echo), finish=lambda y: y).status == "PASS"


@pytest.mark.parametrize(
    ("dot", "says"),
    [
        (lambda a, w: a.abs().float() * a.sign() @ w.float(), "right unless x1 holds -128"),
        (lambda a, w: a.float() @ w.clamp(-90, 90).float(), "right unless x2 holds values as large as 64"),
    ],
)
def test_a_fault_of_some_codes_is_named_by_them(dot, says):
    result = verdict(case_of(Int8), dot=dot)
    assert result.fault == "input-values"
    assert says in result.message


def test_a_fault_of_one_code_is_not_explained_as_a_design():
    def dot(a, w):
        return torch.where(a == -128, -127, a).float() @ w.float()

    def run(case):
        kernels = KernelSource(case.device, {"dot": dot})
        case.rank = replace(case.rank, kernels=kernels, earlier_outputs=EarlierOutputs())
        return check_precision(case, CONFIG, None)[0]

    result = on_ranks(case_of(Int8, k=1024), run)[0]
    assert result.fault == "input-values"
    assert "split-k" not in result.message


def test_a_range_that_is_too_narrow_is_named_by_the_values_that_pass_it():
    result = plain(
        lambda x1, x2, hcom: summed_product(x1.half(), x2, hcom).bfloat16(), reach=1e6, dtype="bf16"
    )
    assert result.fault == "input-values"
    assert "right unless x1 holds values as large as" in result.message


def test_a_kernel_that_loses_all_of_k_is_told_so():
    result = plain(lambda x1, x2, hcom: summed_product(x1[:, :0], x2[:0], hcom), k=5)
    assert result.fault == "inner-tail"
    assert "all of K=5 is lost" in result.message


@pytest.mark.parametrize(("rows", "columns"), [(34, None), (4000, 16)])
@pytest.mark.slow
def test_kept_tensors_hold_the_expected_values(tmp_path, rows, columns):
    def run(case):
        kernels = KernelSource(case.device, {"summed_product": summed_product, "finish": lambda y: -y})
        return check_precision(
            RankCase(case.operator, replace(case.rank, kernels=kernels)), CONFIG, tmp_path / "a"
        )

    on_ranks(case_of(Plain, m=rows, k=16), run)
    for call in torch.load(Path(tmp_path, "a/rank1.pt"), weights_only=True):
        output = call["outputs"]["out"][:, call["expected_columns"]["out"] if columns else slice(None)]
        assert torch.allclose(-output.double(), call["expected"]["out"], atol=0.05)
