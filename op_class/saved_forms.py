"""Each operator's established file names, its C++ golden, and the arguments of its C symbol."""

from dataclasses import replace
from typing import Any

from mc2_harness.op_interface.placement import layout_of
from mc2_harness.op_interface.saved_form import Argument, OutputFiles, SavedForm, describes
from op_class.scaled import pack_sizes

_NULL = Argument("null")
_WORLD = Argument("group", "world")
_OUTPUT = Argument("tensor", "output")


def _tensors(names: str) -> list[Argument]:
    return [Argument("tensor", name) for name in names.split()]


def _integers(*values: int) -> list[Argument]:
    return [Argument("integer", value) for value in values]


# commTurn and streamMode have one legal value each, and so have reduceOp and gatherIndex.
_REDUCE = [_WORLD, Argument("text", "sum"), *_integers(0, 1)]
_GATHER = [_WORLD, *_integers(0, 0, 1)]


def _listed(op: Any, golden: dict[str, object], arguments: list[Argument], **more: Any) -> SavedForm:
    """Of an operator with the list layout."""
    sizes = (str(size) for shape in op.input_tensor_shape for size in shape)
    bin_name = f"{'_'.join(op.input_tensor_dtype)}-{'_'.join(sizes)}"
    form = SavedForm(golden, arguments, bin_name=bin_name, ranges=list(op.input_tensor_range), **more)
    if arguments and any(spec.nz for spec in op.inputs(0)):
        return replace(form, arguments=(), no_call="it cannot convert a weight to the NZ format")
    return form


def _beside_the_folders(reference: str, stem: str) -> OutputFiles:
    return OutputFiles.called(stem)._replace(reference=f"../../{{bin_name}}_{reference}_{{rank}}.bin")


def _group_size(op: Any) -> int:
    return pack_sizes(op.block) if op.blocking else 0


_ALL_REDUCE_TENSORS = {
    "aclnnMatmulAllReduce": "",
    "aclnnMatmulAllReduceV2": "x3",
    "aclnnQuantMatmulAllReduce": "x3 dequant_scale",
    "aclnnQuantMatmulAllReduceV2": "x3 dequant_scale pertoken_scale",
    "aclnnQuantMatmulAllReduceV3": "x3 dequant_scale pertoken_scale commquant_scale1 commquant_scale2",
    "aclnnQuantMatmulAllReduceV4": "x3 pertoken_scale dequant_scale commquant_scale1 commquant_scale2",
    "aclnnWeightQuantMatmulAllReduce": "antiquant_scale antiquant_offset x3",
}


@describes(*_ALL_REDUCE_TENSORS)
def _all_reduce(op: Any, rank: int, chip: str | None) -> SavedForm:
    golden: dict[str, object] = {"family": "all_reduce"}
    arguments = [*_tensors(f"x1 x2 bias {_ALL_REDUCE_TENSORS[op.name]}"), *_REDUCE]
    copies = {f"../../comm_quant_scale_{number}.bin": f"commquant_scale{number}" for number in (1, 2)}
    if op.name == "aclnnQuantMatmulAllReduceV4":
        arguments += _integers(_group_size(op), op.per_tile)
        golden["communication"] = op.x1.format.name if op.per_tile else None
    if op.name == "aclnnWeightQuantMatmulAllReduce":
        arguments += _integers(op.group_rows)
        copies = {"x1_golden.bin": "x1", "bias_fp32.bin": "bias"}
    return _listed(op, golden, [*arguments, _OUTPUT], copies=copies)


def _with_scales(op: Any, collective: list[Argument], chip: str | None) -> list[Argument]:
    """Up to the outputs."""
    mode = Argument("text", "ai_cpu" if chip == "910D" else "aiv")
    scales = [*_tensors("x1scale x2scale"), _NULL, *_integers(op.block_size or 0)]
    return [*_tensors("x1 x2 bias"), *scales, *collective, *_integers(_group_size(op)), mode]


@describes("aclnnMatmulReduceScatter")
def _reduce_scatter(op: Any, rank: int, chip: str | None) -> SavedForm:
    return _listed(op, {"family": "reduce_scatter"}, [*_tensors("x1 x2 bias"), *_REDUCE, _OUTPUT])


@describes("aclnnMatmulReduceScatterV2")
def _reduce_scatter_v2(op: Any, rank: int, chip: str | None) -> SavedForm:
    return _listed(op, {"family": "reduce_scatter"}, [*_with_scales(op, _REDUCE, chip), _OUTPUT, _NULL])


@describes("aclnnAllGatherMatmul", "aclnnAllGatherMatmulV2")
def _all_gather(op: Any, rank: int, chip: str | None) -> SavedForm:
    is_v2, (rows, depth) = op.name.endswith("V2"), op.x1.shape
    gathered = Argument("tensor", "gather_out")
    if not op.gather_output:
        # The "aiv" mode always returns what it gathers.
        shape = (rows * op.ranks, depth) if is_v2 and chip != "910D" else (0,)
        gathered = Argument("scratch", (op.x1.format.name, *shape))
    if is_v2:
        arguments = [*_with_scales(op, _GATHER, chip), _OUTPUT, gathered, _NULL]
    else:
        arguments = [*_tensors("x1 x2 bias"), *_GATHER, _OUTPUT, gathered]
    files = {"gather_out": OutputFiles.called("gather_output")._replace(program="gatherout_npu.bin")}
    return _listed(op, {"family": "all_gather_matmul"}, arguments, files=files)


@describes("aclnnAllGatherQuantBatchMatMul")
def _all_gather_batches(op: Any, rank: int, chip: str | None) -> SavedForm:
    files = {
        "output": _beside_the_folders("cpu_output", "output"),
        "gather_out": _beside_the_folders("gather_out", "gatherout"),
        "gather_pertoken": _beside_the_folders("gather_pertoken_output", "gather_pertoken"),
    }
    return _listed(op, {"family": "all_gather_matmul", "gather_axis": op.gather_axis}, [], files=files)


@describes("aclnnMatmulAlltoAll", "aclnnAlltoAllMatmul")
def _even_exchange(op: Any, rank: int, chip: str | None) -> SavedForm:
    family = "matmul_all_to_all" if op.name == "aclnnMatmulAlltoAll" else "all_to_all_matmul"
    return _listed(op, {"family": family}, [])


@describes("aclnnQuantAllReduce", "aclnnQuantReduceScatter")
def _quant_reduce(op: Any, rank: int, chip: str | None) -> SavedForm:
    scatters = op.name == "aclnnQuantReduceScatter"
    return SavedForm(
        {"family": "reduce_scatter" if scatters else "all_reduce"},
        no_call="its C signature differs between CANN releases",
        reference_in_output_dtype=scatters,
        ranges=op.input_tensor_range,
    )


@describes("aclnnAlltoAllvGroupedMatMul", "aclnnGroupedMatMulAlltoAllv")
def _routed(op: Any, rank: int, chip: str | None) -> SavedForm:
    send, receive = op.counts(rank)
    arguments = [
        *(Argument("stored", name) for name in ("gmm_x", "gmm_weight")),
        *(_NULL, _NULL),
        *(Argument("stored", name) for name in ("mm_x", "mm_weight")),
        Argument("group", "ep" if layout_of(op).ep else "world"),
        *_integers(len(layout_of(op).ep_group(rank))),
        *(Argument("integers", counts) for counts in (send, receive)),
        *_integers(op.trans_gmm_weight_flag, op.mm_out_flag and op.trans_mm_weight_flag),
    ]
    if op.name == "aclnnAlltoAllvGroupedMatMul":
        family, out, mm_out = "all_to_all_v_grouped_matmul", "npu_gmm_y.bin", "npu_mm_y.bin"
        arguments += [*_integers(op.permute_out_flag), *_tensors("out mm_out permute_out")]
    else:
        family, out, mm_out = "grouped_matmul_all_to_all_v", "npu_out.bin", "npu_mm_out.bin"
        arguments += _tensors("out mm_out")
    files = {
        "out": OutputFiles("cpu_out.bin", "output_hccl.bin", out, "output.bin"),
        "mm_out": OutputFiles("cpu_mm_out.bin", "mm_out_hccl.bin", mm_out, "mm_out.bin"),
        "permute_out": OutputFiles(
            "cpu_permute_out.bin", "permute_out_hccl.bin", "npu_permute_out.bin", "permute_out.bin"
        ),
    }
    counts = {"send_counts": send, "recv_counts": receive}
    count_dtype = "int32" if op.input_tensor_dtype[2:3] == ("int32",) else "int64"
    return _listed(op, {"family": family}, arguments, files=files, counts=counts, count_dtype=count_dtype)


@describes("aclnnAlltoAllAllGatherBatchMatMul")
def _batch_matmul(op: Any, rank: int, chip: str | None) -> SavedForm:
    family = "all_to_all_all_gather_batch_matmul"
    activation = ("none", "gelu", "silu", "relu", "fastgelu").index(op.act_type)
    arguments = [
        *_tensors("x1 x2 bias"),
        *(Argument("group", name) for name in ("ep", "tp")),
        *_integers(*op.group_sizes, op.shard_type, activation),
        *_tensors("output gather_out bmm_out"),
    ]
    files = {
        "output": _beside_the_folders("cpu_output", "output"),
        "gather_out": _beside_the_folders("cpu_gatherout", "gatherout"),
        "bmm_out": _beside_the_folders("cpu_bmmout", "bmmout"),
    }
    golden = {"family": family, "shard_type": op.shard_type, "activation": op.act_type}
    return _listed(op, golden, arguments, files=files)


@describes("aclnnGroupedMatMulAllReduce")
def _grouped_all_reduce(op: Any, rank: int, chip: str | None) -> SavedForm:
    lists = [[spec.name for spec in op.tensors(kind)] for kind in ("x1", "x2", "bias")]
    outputs = ["output"] if op.stacks_outputs else [f"output_{index}" for index in range(len(op.x2_shape))]
    arguments = [
        *(Argument("tensors", names) if names else _NULL for names in lists),
        Argument("integers", op.group_list) if op.group_list else _NULL,
        *_integers(op.split_item),
        *_REDUCE,
        Argument("tensors", outputs),
    ]
    golden = {"family": "grouped_matmul_all_reduce", "group_list": op.group_list}
    files = {"output": _beside_the_folders("cpu_output", "output")}
    return SavedForm(golden, arguments, files=files, ranges=list(op.x1_range))


@describes("EngramFetch", "EngramFetchGrad")
def _engram(op: Any, rank: int, chip: str | None) -> SavedForm:
    return _listed(op, {"family": "engram_fetch" if op.name == "EngramFetch" else "engram_fetch_grad"}, [])
