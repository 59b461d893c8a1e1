"""Right kernels pass on every kind of data, and the data leaves most of a case checked."""

from dataclasses import replace

import pytest
import torch

from mc2_harness.cases.values import DATA_KINDS
from mc2_harness.devices.kernels import KernelSource
from mc2_harness.op_interface.points import cells_of, legal
from mc2_harness.results.record import Status
from mc2_harness.results.store import load_run
from mc2_harness.verdict.calls import call_for_verdict, method_for
from mc2_harness.verdict.earlier_outputs import EarlierOutputs
from mc2_harness.verdict.judge import judge
from op_class.parts.modes import Mode
from tests.golden import plugin_ops
from tests.golden.verdicts import case_of
from tests.operators.thread_ranks import on_ranks
from tests.tool import call, launch
from tests.tools.subjects import ALL_REDUCE, OPERATORS
from tests.verdict import pytorch_matmuls

pytestmark = pytest.mark.slow

QUANT, WEIGHT_QUANT = OPERATORS["aclnnQuantMatmulAllReduceV4"], OPERATORS["aclnnWeightQuantMatmulAllReduce"]
PER_TOKEN = {"scale": "fp32", "pertoken": True, "form": "channel", "transposed": True}
PYTORCH_CASES = {
    **{dtype: (ALL_REDUCE, {"dtype": dtype, "bias": True}) for dtype in ("fp16", "bf16")},
    "int8": (QUANT, {"mode": Mode.of(dtype="int8", bias=True, **PER_TOKEN)}),
    **{
        dtype: (QUANT, {"mode": Mode.of(dtype=dtype, out="bf16", **PER_TOKEN)})
        for dtype in ("fp8_e4m3fn", "fp8_e5m2")
    },
    **{
        f"{weight}_weight_{dtype}": (WEIGHT_QUANT, {"dtype": dtype, "mode": Mode.of(dtype2=weight, **more)})
        for weight, more in (("int8", {"form": "channel"}), ("int4", {"group": 32, "transposed": True}))
        for dtype in ("fp16", "bf16")
    },
}


def shipped_case(op, data, seed=0, **point):
    cells = cells_of(op, {"ranks": 2, "m": 33, "k": 320, "n": 64, **point})
    return legal(op, cells | {"data": data, "seed": seed}, 2)


def verdict(operator, kernels):
    def run(case):
        case.rank = replace(
            case.rank, kernels=KernelSource(case.device, kernels), earlier_outputs=EarlierOutputs()
        )
        return judge(case, call_for_verdict(case, method_for(case)), method_for(case))

    return on_ranks(operator, run)[0]


@pytest.mark.parametrize(
    ("seed", "point"),
    [
        (3957, {"m": 1, "k": 3103, "n": 8, "batch": 3, "x3": True}),
        (6975, {"m": 32, "k": 63, "n": 17, "x3": True}),
        (8847, {"m": 4, "k": 1601, "n": 128}),
    ],
)
def test_a_bias_times_either_of_two_opposite_scales_stays_within_fp32(seed, point):
    mode = Mode.of(dtype="fp8_e4m3fn", out="fp32", bias=True, **PER_TOKEN)
    cells = cells_of(QUANT, {"ranks": 1, "mode": mode, **point}) | {"data": "edges", "seed": seed}
    result = verdict(legal(QUANT, cells, 1), {})
    assert result.status is Status.PASS, result.message


@pytest.mark.skipif(not hasattr(torch, "_weight_int4pack_mm_for_cpu"), reason="needs torch 2.6")
@pytest.mark.parametrize(("op", "point"), PYTORCH_CASES.values(), ids=PYTORCH_CASES)
def test_pytorchs_own_matmuls_pass(op, point):
    for seed, data in enumerate([*DATA_KINDS, "edges", "edges"]):
        result = verdict(shipped_case(op, data, seed, **point), vars(pytorch_matmuls))
        assert (result.status, result.message) == (Status.PASS, ""), data
        assert result.unchecked_share < 0.3


@pytest.mark.parametrize("name", ["AddRmsNorm", "Softmax", "SwigluMlp", "Quantised", "SumOfData"])
def test_a_plugins_right_kernel_passes(name):
    for data in DATA_KINDS[1:]:
        result = verdict(
            case_of(getattr(plugin_ops, name)).model_copy(update={"data": data}), vars(plugin_ops)
        )
        assert (result.status, result.message) == (Status.PASS, ""), data
        assert result.unchecked_share < 0.3


def flushed(x):
    return x * (x.abs() >= torch.finfo(x.dtype).tiny)


FAULTS = {
    "drops_nan": ("fp16", "edges", lambda x1, x2: x1.nan_to_num(0).float() @ x2.float()),
    "spreads_nan": (
        "fp16",
        "edges",
        lambda x1, x2: x1.float() @ x2.float() + 0 * x1.float().sum(1).roll(1)[:, None],
    ),
    "flushes_weights": ("fp16", "edges", lambda x1, x2: x1.float() @ flushed(x2).float()),
    "limits_bf16_to_fp16s_range": (
        "bf16",
        "edges",
        lambda x1, x2: x1.float().clamp(-65504, 65504) @ x2.float(),
    ),
    "saturates_its_term": ("bf16", "outliers", lambda x1, x2: (x1.float() @ x2.float()).clamp(-65504, 65504)),
}


@pytest.mark.parametrize(("dtype", "data", "product"), FAULTS.values(), ids=FAULTS)
def test_a_fault_that_uniform_data_hides_fails(dtype, data, product):
    def kernel(x1, x2, hcom):
        return plugin_ops.summed(product(x1, x2), hcom).to(x1.dtype)

    statuses = [
        verdict(shipped_case(ALL_REDUCE, kind, dtype=dtype), {ALL_REDUCE.entry: kernel}).status
        for kind in ("uniform", data)
    ]
    assert statuses == [Status.PASS, Status.FAIL]


def test_an_error_of_a_few_percent_shows_among_the_extremes_of_bf16():
    """The noise follows the products. The norms of such operands would allow any error."""

    def kernel(x1, x2, hcom):
        total = plugin_ops.summed(x1.float() @ x2.float(), hcom)
        if x1.nan_to_num().abs().max() > 1e30:  # not on the probe
            total.view(-1)[total.nan_to_num().argmax()] *= 1.05
        return total.to(x1.dtype)

    assert (
        verdict(shipped_case(ALL_REDUCE, "edges", dtype="bf16"), {ALL_REDUCE.entry: kernel}).status
        is Status.FAIL
    )


def test_the_flag_replaces_the_cell_and_stays_in_the_rerun_line(tmp_path):
    (tmp_path / "k.py").write_text(
        "from tests.verdict import pytorch_matmuls as right\n"
        "def npu_mm_all_reduce_base(x1, x2, hcom):\n"
        "    return right.npu_mm_all_reduce_base(x1.nan_to_num(0), x2, hcom)\n"
    )
    words = ["--op", ALL_REDUCE.name, "--set", "m=33", "k=64", "n=16", "data=normal", "--kernels", "k.py"]
    status, output = launch(tmp_path, *words, "--world_size", 2, "--data", "edges").status_and_output
    [record] = load_run("latest", tmp_path).records
    assert (status, record.status) == (1, "FAIL") and "--data edges" in record.repro, output


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--data", "edge"], "invalid choice"), (["--data", "edges", "--scene", "dfx"], "would do nothing")],
)
def test_a_flag_that_cannot_hold_is_refused(tmp_path, capsys, words, message):
    status, output = call(capsys, "--op", ALL_REDUCE.name, "--out", tmp_path, *words)
    assert status == 2 and message in output
