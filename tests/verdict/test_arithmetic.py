"""Declared arithmetic allows a kernel its design and no more."""

import shlex
from dataclasses import replace

import pytest
import torch

from mc2_harness.cases.case import Case
from mc2_harness.cases.columns import Columns, RowError
from mc2_harness.devices.kernels import KernelSource
from mc2_harness.engine.config import RunConfig
from mc2_harness.op_interface.points import cells_of, legal, modest_point
from mc2_harness.scenes.precision.ranks import check_precision
from mc2_harness.scenes.table import scene_called
from mc2_harness.verdict.earlier_outputs import EarlierOutputs
from tests.golden import plugin_ops
from tests.golden.verdicts import case_of
from tests.operators.thread_ranks import on_ranks
from tests.tool import launch, statuses
from tests.tools.subjects import OPERATORS
from tests.verdict import designed_kernels as designs

pytestmark = pytest.mark.slow

ALL_REDUCE = OPERATORS["aclnnMatmulAllReduce"]
ALLOWANCES = "flush,truncate,split-k"
CONFIG = RunConfig(scene=scene_called("npu"))


def verdict(operator, words, kernels):
    def run(case):
        source = KernelSource(case.device, kernels)
        case.rank = replace(case.rank, kernels=source, earlier_outputs=EarlierOutputs())
        return check_precision(case, CONFIG, None)[0]

    return on_ranks(operator.model_copy(update={"arithmetic": words}), run)[0]


def all_reduce(words, product=designs.exact, total=designs.in_fp32, ranks=2, values=(-1, 1), **point):
    cells = cells_of(ALL_REDUCE, {"ranks": ranks, "m": 32, "k": 512, "n": 32, **point})
    operator = legal(ALL_REDUCE, cells | {"input_tensor_range": [values] * 3}, ranks)
    return verdict(operator, words, {"npu_mm_all_reduce_base": designs.all_reduce_kernel(product, total)})


@pytest.mark.parametrize(
    ("word", "product", "case"),
    [
        ("flush", designs.flushing(), {"values": (-0.003, 0.003)}),
        ("flush", designs.flushing(), {"values": (0, 0.01), "k": 4, "ranks": 4}),
        ("split-k", designs.splitting(128), {}),
        ("split-k", designs.splitting(2048), {"k": 32768, "dtype": "bf16", "m": 16, "n": 16}),
    ],
)
def test_a_design_passes_when_it_is_declared_and_is_named_when_it_is_not(word, product, case):
    assert all_reduce(word, product, **case).status == "PASS"
    undeclared = all_reduce("", product, **case)
    assert undeclared.status == "FAIL"
    assert undeclared.message.endswith(f"it passes with --arithmetic {word}")


def test_only_flush_explains_nan_from_an_infinity_times_a_subnormal():
    cells = cells_of(ALL_REDUCE, {"ranks": 2, "m": 32, "k": 512, "n": 32})
    operator = legal(ALL_REDUCE, cells | {"input_tensor_range": "[(inf,inf),(-1e-3,1e-3),(0,1)]"}, 2)
    kernels = {"npu_mm_all_reduce_base": designs.all_reduce_kernel(designs.flushing())}
    assert verdict(operator, "flush", kernels).status == "PASS"

    def all_nan(x1, x2):
        return designs.exact(x1, x2).nan_to_num(torch.nan, torch.nan, torch.nan)

    kernels = {"npu_mm_all_reduce_base": designs.all_reduce_kernel(all_nan)}
    assert verdict(operator, ALLOWANCES, kernels).status == "FAIL"


class WideSum(plugin_ops.Summed):
    """Only fp32 shows an accumulator's last bit in a short K."""

    dtype: str = "fp32"

    def golden(self, x, ops):
        return {"out": self.summed(x, ops)}

    def fused(self, x, kernels, group):
        return {"out": kernels.summed_product(x.x1, x.x2, group.hcom)}


def test_truncate_allows_the_last_bit_of_the_accumulator_and_no_more():
    def wide_sum(words, bits):
        kernel = designs.all_reduce_kernel(designs.truncating(bits))
        return verdict(
            case_of(WideSum, 1, k=4096, m=16, n=32, dtype="fp32"), words, {"summed_product": kernel}
        )

    assert wide_sum("truncate", 24).status == "PASS"
    assert wide_sum("", 24).message.endswith("it passes with --arithmetic truncate")
    assert wide_sum("truncate", 20).status == "FAIL"


def test_two_missing_words_are_both_named():
    def product(x1, x2):
        return sum(map(designs.flushing(), x1.split(128, 1), x2.split(128)))

    result = all_reduce("truncate", product, values=(-0.01, 0.01), k=512, m=64, n=64)
    assert result.message.endswith("--arithmetic flush,split-k")


@pytest.mark.parametrize(
    ("product", "case"),
    [
        pytest.param(designs.flushing(limit=16), {"values": (-0.05, 0.05)}, id="flushes normal numbers"),
        pytest.param(designs.truncating(bits=14), {}, id="a narrow accumulator"),
        pytest.param(designs.splitting(16), {}, id="rounds after each small tile"),
        pytest.param(lambda x1, x2: designs.exact(x1[:, :-2], x2[:-2]), {"k": 4096}, id="loses the tail"),
        pytest.param(lambda x1, x2: designs.exact(x1.bfloat16().half(), x2), {}, id="narrows an operand"),
    ],
)
def test_a_fault_fails_whatever_is_declared_and_no_word_is_named(product, case):
    assert all_reduce(ALLOWANCES, product, **case).status == "FAIL"
    assert "--arithmetic" not in all_reduce("", product, **case).message


def test_truncate_is_about_the_accumulator_and_not_the_output():
    assert all_reduce("truncate", designs.cutting_its_output, ranks=1).status == "FAIL"


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("ranks", [3, 4])
def test_fp32_rank_sum_fails_a_16_bit_sum_in_any_order(ranks, dtype):
    case = {"ranks": ranks, "dtype": dtype}
    assert all_reduce("fp32-rank-sum", **case).status == "PASS"
    assert all_reduce("", total=designs.in_order, **case).status == "PASS"
    for total in (designs.in_order, designs.backwards, designs.as_a_tree):
        result = all_reduce("fp32-rank-sum", total=total, **case)
        assert (result.status, result.fault) == ("FAIL", "low-precision")
        assert result.message.startswith("fp32-rank-sum is declared, but")


def test_fp32_rank_sum_says_when_it_checks_nothing():
    assert any("fp32-rank-sum is not checked" in note for note in all_reduce("fp32-rank-sum").notes)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_a_plain_kernel_passes_with_every_allowance(name):
    op = OPERATORS[name]
    assert verdict(legal(op, cells_of(op, modest_point(op, 2)), 2), ALLOWANCES, {}).status == "PASS"


def test_a_design_is_carried_through_a_later_step():
    operator = case_of(plugin_ops.AddRmsNorm, k=512)
    kernels = vars(plugin_ops) | {"summed_product": designs.all_reduce_kernel(designs.splitting(64))}
    assert verdict(operator, ALLOWANCES, kernels).status == "PASS"
    no_gamma = {"rms_norm_kernel": lambda y, gamma: plugin_ops.rms_norm_kernel(y, gamma.sign())}
    assert verdict(operator, ALLOWANCES, kernels | no_gamma).status == "FAIL"


@pytest.mark.parametrize(
    "cell", ["split-k,flush", "Flush, split_k", "[flush，split-k]", ["flush", "split-k"]]
)
def test_spellings(cell):
    assert Columns.from_row(Case.of({"arithmetic": cell})).arithmetic == "flush,split-k"


def test_an_unknown_word_is_refused():
    with pytest.raises(RowError, match=r"\(arithmetic\): found 'ftz', expected any of flush"):
        Columns.from_row(Case.of({"arithmetic": "ftz"}))


def test_the_flag_adds_to_the_cell():
    case = Case.of({"arithmetic": "fp32-rank-sum"}).with_overrides({"arithmetic": "flush"})
    assert Columns.from_row(case).arithmetic == "flush,fp32-rank-sum"


@pytest.mark.slow
def test_the_flag_and_its_rerun_line(tmp_path):
    words = ["--op", ALL_REDUCE.name, "--set", "case_name=a", "k=512", "--kernels", designs.__file__]
    done = launch(tmp_path, *words, "--world_size", 2, "--arithmetic", "split-k", "--arithmetic", "flush")
    assert "--arithmetic flush,split-k" in done.records["a"].repro
    assert statuses(launch(tmp_path, *shlex.split(done.records["a"].repro)[1:]).records) == {"a": "PASS"}
    assert statuses(launch(tmp_path, *words, "--world_size", 2).records) == {"a": "FAIL"}
    assert launch(tmp_path, *words, "--arithmetic", "ftz").status == 2
