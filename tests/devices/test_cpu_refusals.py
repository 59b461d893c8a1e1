"""No rank is needed: the group here cannot communicate, so a late refusal would be another error."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map_only

from mc2_harness.devices import groups
from mc2_harness.devices.cpu_kernels.checks import enforce_documented_limits
from mc2_harness.results.ascend_logs.codes import is_refusal
from tests.shipped_kernels import kernels

GROUP = SimpleNamespace(size=lambda: 2, rank=lambda: 0)


def maker(dtype):
    return lambda *shape: torch.empty(shape, dtype=dtype, device="meta")


h, f, i8, u8, i32 = map(maker, (torch.float16, torch.float32, torch.int8, torch.uint8, torch.int32))
f8 = maker(torch.float8_e4m3fn)


def call(entry, *args, **keywords):
    """A legal call, from which each case changes some arguments: by position (_0, _1...) or by keyword."""

    def changed(**changes):
        positional = [changes.pop(f"_{index}", value) for index, value in enumerate(args)]
        return entry, positional, {**keywords, **changes}

    return changed


reduce = call("npu_mm_all_reduce_base", h(4, 256), h(256, 8), "g")
int8 = call("npu_mm_all_reduce_base", i8(4, 256), i8(256, 8), "g", dequant_scale=f(8))
weight = call("npu_mm_all_reduce_base", h(4, 256), i8(256, 8), "g", antiquant_scale=h(8))
gather = call("npu_all_gather_base_mm", h(4, 256), h(256, 8), "g", 2)
scatter = call("npu_mm_reduce_scatter_base", h(4, 256), h(256, 8), "g", 2)
FP8 = (f8(4, 256), f8(8, 256).t(), "g", 2)
fp8 = call("npu_all_gather_quant_mm", *FP8, x1_scale=f(1), x2_scale=f(1), y_dtype=5)
block = call(
    "npu_quant_mm_reduce_scatter", *FP8, x1_scale=f(1, 2), x2_scale=f(2, 1), y_dtype=5, group_sizes=[128] * 3
)
MX = {"x1_scale": u8(4, 4, 2), "x2_scale": u8(4, 8, 2), "x1_scale_dtype": 293, "x2_scale_dtype": 293}
mx = call("npu_quant_mm_reduce_scatter", *FP8, **MX, y_dtype=5)
qbmm = call("npu_all_gather_quant_bmm", i8(2, 3, 8), i8(8, 4), f(4), "g", 2)
routed = call("npu_alltoallv_gmm", h(4, 8), h(1, 8, 6), "g", 2, [1, 3], [1, 2])
bmm = call("npu_alltoall_allgather_bmm", h(4, 3, 8), h(2, 16, 6), "g", 2, "other", 2)
grouped = call(
    "npu_grouped_mat_mul_all_reduce", [h(4, 8)], [h(8, 6)] * 2, "g", split_item=3, group_list=[1, 4]
)
summed = call("quant_reduce_scatter", i8(4, 1024), f(4, 8), "g", 2)
before = call("npu_matmul_all_to_all", h(4, 8), h(8, 6), "g", 2)
after = call("npu_all_to_all_matmul", h(4, 8), h(16, 6), "g", 2)
LEGAL = [
    reduce,
    int8,
    weight,
    gather,
    scatter,
    fp8,
    block,
    mx,
    qbmm,
    routed,
    bmm,
    grouped,
    summed,
    before,
    after,
]

SENSELESS = {
    "x1 has k=256 but x2 has k=255": reduce(_1=h(255, 8)),
    "x1 must have 2 or 3 axes, not 1": reduce(_0=h(256)),
    "x2 must have 2 axes, not 3": reduce(_1=h(1, 256, 8)),
    "x2 must be fp16, not fp32": reduce(_1=f(256, 8)),
    "x1 must be fp16 or bf16 or fp32, not int32": reduce(_0=i32(4, 256)),
    "no communicator is called 'h'": reduce(_2="h"),
    "bias must have shape [8], not [1, 8]": reduce(bias=h(1, 8)),
    "bias must be fp16, not fp32": reduce(bias=f(8)),
    "x3 must have shape [4, 8]": reduce(x3=h(8)),
    "x3 must have the output's dtype": reduce(x3=f(4, 8)),
    "reduce_op must be 'sum', not 'max'": reduce(reduce_op="max"),
    "comm_turn must be 0": reduce(comm_turn=1),
    "dequant_scale cannot be given unless x1 is quantised": reduce(dequant_scale=f(8)),
    "antiquant_scale cannot be given unless x2": reduce(antiquant_scale=h(8)),
    "comm_quant_mode=1 needs fp8 inputs": int8(comm_quant_mode=1),
    "dequant_scale is needed": int8(dequant_scale=None, pertoken_scale=f(4)),
    "dequant_scale must have shape [1] or [8] or [1, 8], not [7]": int8(dequant_scale=f(7)),
    "pertoken_scale must be fp32": int8(pertoken_scale=h(4)),
    "pertoken_scale must have shape": int8(pertoken_scale=f(5)),
    "bias must be int32": int8(bias=f(8)),
    "comm_quant_scale_2 is needed with the other": int8(comm_quant_scale_1=h(8)),
    "comm_quant_scale_2 must have shape": int8(comm_quant_scale_1=h(8), comm_quant_scale_2=h(1)),
    "y_dtype is needed with fp8_e4m3fn": int8(_0=FP8[0], _1=FP8[1]),
    "antiquant_scale is needed": weight(antiquant_scale=None),
    "antiquant_scale must have shape [8, 8]": weight(antiquant_group_size=32),
    "antiquant_offset must have shape [8]": weight(antiquant_offset=h(1)),
    "'g' has 2 ranks, not 4": gather(_3=4),
    "gather_index must be 0": gather(gather_index=1),
    "comm_mode must be": gather(comm_mode="fast"),
    "x2_scale cannot be given": gather(x2_scale=f(1)),
    "m (3) must be divisible by the 2 ranks": scatter(_0=h(3, 256)),
    "y_dtype is needed with quantised": fp8(y_dtype=None),
    "x1_scale is needed": fp8(x1_scale=None),
    "a per-tensor x1_scale must have shape [1]": fp8(x1_scale=f(4)),
    "amax_output must be False": fp8(amax_output=True),
    "quant_scale cannot be given": fp8(quant_scale=f(1)),
    "torch.uint8 names no number format": fp8(_0=u8(4, 256)),
    "cannot be read as fp8_e8m0": fp8(x2_scale_dtype=293),
    "group_sizes must be three sizes": block(group_sizes=[128, 128]),
    "x2_scale must have shape [2, 1]": block(x2_scale=f(1, 2)),
    "3 scales do not divide a size of 4": block(group_sizes=None, x1_scale=f(3, 2)),
    "x2_scale must have shape [4, 8, 2]": mx(x2_scale=u8(8, 4, 2)),
    "MX group_sizes must be": mx(group_sizes=[1, 1, 64]),
    "gather_axis must be 0 or 1": qbmm(gather_axis=2),
    "send_counts add up to 5, but gmm_x has 4 rows": routed(_4=[1, 4]),
    "recv_counts needs 2 x 1 entries, not 3": routed(_5=[1, 1, 1]),
    "send_counts cannot hold -1": routed(_4=[5, -1]),
    "sends itself [1] rows but expects [2]": routed(_5=[2, 2]),
    "mm_weight is needed with mm_x": routed(mm_x=h(2, 8)),
    "E (3) must be divisible": bmm(_0=h(3, 3, 8)),
    "weight must have shape [2, 8, 6]": bmm(shard_type=1),
    "act_type must be": bmm(act_type="tanh"),
    "running totals that end at x's 4 rows": grouped(group_list=[1, 3]),
    "group_list cannot be given with split_item=0": grouped(split_item=0),
    "1 biases but 2 weights": grouped(bias=[h(6)]),
    "a single output needs one n": grouped(_1=[h(8, 6), h(8, 7)]),
    "scales must have shape [4, 8]": summed(_1=f(4, 16)),
    "the number of rows (3) must be divisible": summed(_0=i8(3, 1024), _1=f(3, 8)),
    "n (5) must be divisible": before(_1=h(8, 5)),
    "x1 has k=16 but x2 has k=8": after(_1=h(8, 6)),
}

UNDOCUMENTED = {
    "x1 must be fp16 or bf16": reduce(_0=f(4, 256), _1=f(256, 8)),
    "x1 must be contiguous": gather(_0=h(256, 4).t()),
    "k must lie in [256, 65534], not be 255": gather(_0=h(4, 255), _1=h(255, 8)),
    "k must lie in [256, 65534], not be 65535": scatter(_0=h(4, 65535), _1=h(65535, 8)),
    "k must lie in [1, 65535]": int8(_0=i8(4, 65536), _1=i8(65536, 8)),
    "n must lie in [1, 65535]": int8(_1=i8(256, 65536), dequant_scale=f(1)),
    "quantised inputs cannot be empty": int8(_0=i8(0, 256)),
    "a multiple of 32 below k, not 256": weight(antiquant_scale=h(1, 8), antiquant_group_size=256),
    "per-block scales take no bias": block(bias=f(8)),
    "fp4 needs a transposed x2": mx(_0=u8(4, 128), _1=u8(256, 4), x1_dtype=296, x2_dtype=296),
    "local experts must lie in [1, 48]": routed(_0=h(98, 8), _1=h(49, 8, 6), _4=[1] * 98, _5=[1] * 98),
    "top-k must lie in [2, 8]": routed(mm_x=h(4, 8), mm_weight=h(8, 2)),
    "the EP and TP groups must differ": bmm(_4="g"),
    "groups must lie in [1, 64]": grouped(_1=[h(8, 6)] * 65, group_list=[4] * 65),
    "H must lie in [1024, 8192]": summed(_0=i8(4, 896), _1=f(4, 7)),
    "H must be a multiple of 128": summed(_0=i8(4, 1025), _1=f(4, 9)),
}


@pytest.fixture(autouse=True)
def silent_groups(monkeypatch):
    monkeypatch.setattr(groups, "_groups", {"g": GROUP, "other": GROUP})
    yield
    enforce_documented_limits(False)


def assert_refused(problem, entry, args, keywords):
    args, keywords = tree_map_only(
        torch.Tensor, lambda t: torch.empty_like(t, device="cpu"), (args, keywords)
    )
    with pytest.raises(RuntimeError, match=re.escape(problem)) as refusal:
        kernels()[entry](*args, **keywords)
    assert f"{entry} failed on the cpu device, error code is 161002, EZ1001: " in str(refusal.value)
    assert is_refusal(str(refusal.value))


def output_dtype(entry, args, keywords):
    outputs = kernels()[entry](*args, **keywords)
    return (outputs if torch.is_tensor(outputs) else outputs[0]).dtype


@pytest.mark.parametrize("legal", LEGAL)
def test_the_unchanged_calls_are_within_the_documented_limits(legal):
    enforce_documented_limits(True)
    assert output_dtype(*legal()).is_floating_point


@pytest.mark.parametrize("problem", SENSELESS)
def test_senseless_arguments_are_always_refused(problem):
    assert_refused(problem, *SENSELESS[problem])


@pytest.mark.parametrize("problem", UNDOCUMENTED)
def test_a_documented_limit_is_refused_only_on_request(problem):
    assert output_dtype(*UNDOCUMENTED[problem]).is_floating_point
    enforce_documented_limits(True)
    assert_refused(problem, *UNDOCUMENTED[problem])


def test_an_elastic_buffer_refuses_misuse():
    make, ids = kernels()["ElasticBuffer"], torch.zeros(3, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="not a multiple of 2 MiB"):
        make(GROUP, num_cpu_bytes=1)
    with pytest.raises(RuntimeError, match="storage needs 2097152 bytes"):
        make(GROUP).engram_write(torch.zeros(4, 8))
    buffer = make(GROUP, num_cpu_bytes=2 << 20, num_max_tokens_per_rank=2, with_grad=True)
    with pytest.raises(RuntimeError, match="engram_write must come before"):
        buffer.engram_fetch(ids)
    buffer.engram_write(torch.zeros(4, 8))
    with pytest.raises(RuntimeError, match="EZ1001: 3 ids exceed"):
        buffer.engram_fetch(ids)
    with pytest.raises(RuntimeError, match="EZ1001: indices must be int32"):
        buffer.engram_fetch(ids.long())
