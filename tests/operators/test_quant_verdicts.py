"""The verdict on quantised kernels that are wrong in a quantised way, and on large cases."""

import pytest

from mc2_harness.cases.writer import write_workbook
from mc2_harness.op_interface.points import example_cells
from mc2_harness.op_interface.space import Example
from op_class.gather_scatter.v2_cases import MX, PER_BLOCK, PER_TENSOR
from op_class.parts.modes import Mode
from op_class.registry import operators
from tests.operators.quant_rows import BATCH, E4M3, GATHER, SCATTER, V1, V3, V4, WEIGHT
from tests.tool import launch, records_in

pytestmark = pytest.mark.slow

# M picks the fault. The scatter follows the documents that the goldens do not.
KERNELS = """
import torch, torch.distributed as dist
from mc2_harness import process_group
from mc2_harness.devices.cpu_kernels.library import kernels

def npu_quant_mm_reduce_scatter(x1, x2, hcom, world_size, *, x1_scale, x2_scale, y_dtype, bias=0):
    term = (x1.float() @ x2.float() * x1_scale * x2_scale + bias).to(y_dtype)
    dist.all_reduce(term, group=process_group(hcom))
    return term.chunk(world_size)[dist.get_rank()].clone(), None

def npu_mm_all_reduce_base(x1, x2, hcom, **keywords):
    if len(x1) == 41:
        keywords["dequant_scale"] = keywords["dequant_scale"] * 1.05
    if len(x1) == 42:
        keywords["comm_quant_scale_2"] = keywords["comm_quant_scale_2"].roll(1)
    if len(x1) == 43:
        keywords["pertoken_scale"] = keywords["pertoken_scale"].flip(-1)
    if len(x1) == 44:
        keywords["antiquant_offset"] = -keywords["antiquant_offset"]
    if len(x1) == 45:
        keywords["dequant_scale"] = keywords["dequant_scale"].clone()
        dist.broadcast(keywords["dequant_scale"].view(torch.half), 0, process_group(hcom))
    if len(x1) == 46 and dist.get_rank():
        keywords["dequant_scale"] = keywords["dequant_scale"] * 2
    return kernels()["npu_mm_all_reduce_base"](x1, x2, hcom, **keywords)

def npu_all_gather_quant_mm(x1, *others, **keywords):
    output, *rest = kernels()["npu_all_gather_quant_mm"](x1, *others, **keywords)
    return output.to(torch.float8_e5m2).to(output.dtype) if len(x1) == 24 else output, *rest
"""
SMALL, LARGE = {"k": 320, "n": 130}, {"m": 256, "k": 320, "n": 1030}
PER_TILE = Mode.of(dtype=E4M3, out="bf16", per_tile=True, scale="fp32", form="channel", pertoken=True)
GROUPED = Mode.of(dtype2="int4", group=32, offset=True, transposed=True)
UNBIASED = Mode.of(dtype=E4M3, out="fp32", per_tensor=True)
ONE_SCALE = {"form": "tensor", "mode": Mode.of(dtype="int8", scale="bf16")}
TOKEN_SCALES = Mode.of(dtype="int8", out="fp16", scale="fp32", pertoken=True)
WRONG = {
    "whole_scale_product": (SCATTER, SMALL | {"m": 40, "mode": UNBIASED}),
    "bias_after_scales": (SCATTER, SMALL | {"m": 40, "mode": PER_TENSOR}),
    "five_percent_under_fp8": (V4, SMALL | {"m": 41, "mode": PER_TILE}),
    "neighbours_comm_scale": (V3, SMALL | {"m": 42}),
    "mx_pairs_swapped": (V4, SMALL | {"m": 43, "mode": MX}),
    "offset_subtracted": (WEIGHT, SMALL | {"m": 44, "mode": GROUPED}),
    "rank_0s_scale": (V1, SMALL | {"m": 45} | ONE_SCALE),
    "one_term_doubled": (V1, SMALL | {"m": 46} | ONE_SCALE),
    "two_mantissa_bits": (GATHER, {"m": 24, "k": 300, "n": 72, "mode": TOKEN_SCALES}),
}
RIGHT = {
    "int8_wire": (V3, LARGE | {"bias": True, "x3": True}),
    "blocks": (V4, LARGE | {"mode": PER_BLOCK, "batch": 2}),
    "groups": (WEIGHT, LARGE | {"mode": GROUPED}),
    "mx": (GATHER, LARGE | {"mode": MX, "gather_output": True}),
    "batches": (BATCH, LARGE | {"pertoken": "flat", "gather_axis": 1}),
}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    (folder / "kernels.py").write_text(KERNELS)
    cases = WRONG | RIGHT
    for op in (operators()[name] for name in dict(cases.values())):
        rows = [
            example_cells(op, Example(label, point)) | {"case_name": label}
            for label, (name, point) in cases.items()
            if name == op.name
        ]
        write_workbook(folder / "books" / f"{op.name}.xlsx", {"Sheet1": rows}, op)
    launch(folder, "--xlsx", "books", "--world_size", 2, "--device", "cpu", "--kernels", "kernels.py")
    return records_in(folder)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_fails(records, name):
    assert records[name].status == "FAIL", records[name]


def test_the_other_readings_are_named(records):
    scale, bias = records["whole_scale_product"], records["bias_after_scales"]
    assert (scale.fault, bias.fault) == ("scale", "bias") and "other reading" in scale.message


def test_faults_that_look_like_others_on_the_probe_are_told_apart(records):
    faults = [records[name].fault for name in ("rank_0s_scale", "one_term_doubled", "two_mantissa_bits")]
    assert faults == ["scale", "duplicated-rank", "low-precision"]


@pytest.mark.parametrize("name", RIGHT)
def test_a_large_case_passes_on_samples_and_an_exact_probe(records, name):
    record = records[name]
    assert (record.status, record.method) == ("PASS", "sampled"), record
    assert not any("not exact" in note for note in record.notes)
