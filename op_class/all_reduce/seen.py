"""Rows of this family from profiles, ATK's cases, captures and models."""

from collections.abc import Iterator
from math import ceil, prod

from mc2_harness.op_interface.extras import entries_of
from mc2_harness.op_interface.points import cells_of
from mc2_harness.op_interface.seen_calls import CallReader, ModelStep, Row, SeenCall, SeenTensor
from op_class.all_reduce.add_rms_norm import MatmulAllReduceAddRmsNorm
from op_class.all_reduce.plain import MatmulAllReduce, MatmulAllReduceV2
from op_class.all_reduce.quant import QuantMatmulAllReduce, QuantMatmulAllReduceV2, QuantMatmulAllReduceV3
from op_class.all_reduce.quant_v4 import QuantMatmulAllReduceV4
from op_class.all_reduce.weight_quant import WeightQuantMatmulAllReduce
from op_class.common import PLAIN
from op_class.parts.seen_products import (
    Cells,
    SeenProduct,
    apply_test_options,
    tensor_cells,
    transposed_unless_k,
)

_INPUTS = ("x1", "x2", "bias", "x3", "antiquant_scale", "antiquant_offset", "dequant_scale", "pertoken_scale")
_COMM_SCALES = ("comm_quant_scale_1", "comm_quant_scale_2")
# ATK's executors divide the first axis of x1 by this, on any number of ranks.
_ATK_PARTS = 8
# The bits of ATK's optional_input, from the lowest but one.
_WEIGHT_BITS = (("x3",), ("bias",), ("antiquant_offset",))
_QUANT_BITS = (("x3",), ("bias",), _COMM_SCALES, ("pertoken_scale",))


def _read(call: SeenCall) -> Row:
    product, x3 = SeenProduct(call), call.get("x3")
    is_plain = product.x2.dtype in PLAIN
    cells = {"world_size": call.ranks(), **product.cells(takes_nz=not is_plain)}
    if is_plain and not (x3 or call.name.lower().endswith("v2")):
        return Row(MatmulAllReduce, cells)
    cells |= {"is_x3": bool(x3), **tensor_cells("x3", x3, (-1, 1))}
    if is_plain:
        return Row(MatmulAllReduceV2, cells)
    return _weight_quant(product, cells) if product.x1.dtype in PLAIN else _quant(product, cells)


def _weight_quant(product: SeenProduct, cells: Cells) -> Row:
    call = product.call
    scale, offset = (
        product.stored(call.need("antiquant_scale", 1, 2)),
        product.stored(call.get("antiquant_offset")),
    )
    assert scale is not None
    groups = scale.shape[1 if product.is_transposed else 0] if len(scale.shape) == 2 else 1
    rows = call.setting(
        "antiquant_group_size", 32 * ceil(product.k / groups / 32) if groups > 1 else 0, groups > 1
    )
    is_int4 = product.x2.dtype == "int4"
    cells |= {
        "quant_mode": "a16w4" if is_int4 else "a16w8",
        **tensor_cells(
            "antiquant_scale", scale, (0.002, 0.02) if product.x2.dtype == "int8" else (0.05, 0.2)
        ),
        "is_antiquant_offset": bool(offset),
        **tensor_cells("antiquant_offset", offset, (-8, 8)),
        "is_group_size": bool(rows),
        "antiquant_group_size": rows,
    }
    return Row(WeightQuantMatmulAllReduce, cells)


def _quant(product: SeenProduct, cells: Cells) -> Row:
    call = product.call
    columns = call.get("x2_scale") or call.need("dequant_scale", 1, 2, 3)
    rows, comm_scales = call.get("x1_scale") or call.get("pertoken_scale"), list(map(call.get, _COMM_SCALES))
    cells |= product.scale_cells(("pertoken_scale", "dequant_scale"), rows, columns)
    cells |= {"is_pertoken": True} if rows else {}
    for number, scale in enumerate(filter(None, comm_scales), 1):
        name = f"commquant_scale{number}"
        cells |= {"is_commquant": True, f"{name}_shape": list(scale.shape), f"{name}_dtype": scale.dtype}
        if scale.range:
            call.note("dropped the ranges of the communication's scales, which are derived from the data")
    if product.x1.dtype == "int8":
        plainer = QuantMatmulAllReduceV2 if rows else QuantMatmulAllReduce
        return Row(QuantMatmulAllReduceV3 if any(comm_scales) else plainer, cells)
    kind = {"mx": "mxfp", "per_block": "per_block"}.get(product.blocking(rows) or "")
    kind = kind or ("per_tile" if call.setting("comm_quant_mode", 0, matters=True) else "per_channel")
    return Row(QuantMatmulAllReduceV4, cells | {"quant_type": kind, "x3_dtype": product.output_dtype("fp16")})


def _read_with_norm(call: SeenCall) -> Row:
    op = MatmulAllReduceAddRmsNorm
    cells = {name: cell for name, cell in _read(call).cells.items() if name in op.model_fields}
    if call.need("x2", 2).nz:
        call.note("dropped the NZ layout of x2")
    cells |= tensor_cells("residual", call.need("residual", 3), (-1, 1))
    cells |= tensor_cells("gamma", call.need("gamma", 1), (0.5, 1.5))
    is_inplace = "inplace" in call.name.lower() or call.name in op.other_entries
    return Row(op, cells | {"epsilon": call.setting("epsilon", 1e-6, matters=True), "is_inplace": is_inplace})


def _from_atk(call: SeenCall) -> None:
    apply_test_options(call)
    x1 = call.need("x1", 2, 3)
    addend = call.get("x3") or call.get("residual")
    if not (addend and prod(addend.shape[:-1]) == prod(x1.shape[:-1])):
        call.put("x1", SeenTensor((x1.shape[0] // _ATK_PARTS or x1.shape[0], *x1.shape[1:]), *x1[1:]))
    transposed_unless_k(call)
    if (flag := call.setting("is_transpose")) is not None:
        call.settle(transpose_x2=flag)
    is_bare = call.name.endswith("V2") and call.need("x2", 2).dtype in PLAIN and call.setting("id") % 4 == 1
    absent: list[tuple[str, ...]] = [("bias", "x3")] if is_bare else []
    if (bits := call.setting("optional_input")) is not None:
        names = _WEIGHT_BITS if x1.dtype in PLAIN else _QUANT_BITS
        absent += [tensors for place, tensors in enumerate(names, 1) if not bits >> place & 1]
    for tensors in absent:
        for name in tensors:
            call.put(name, None)


def model_rows(step: ModelStep) -> Iterator[tuple[str, Row]]:
    for layer, (k, n) in step.row_parallel.items():
        point = {"ranks": step.tp, "m": step.tokens, "k": k, "n": n, "dtype": step.dtype, "transposed": True}
        yield layer, Row(MatmulAllReduce, cells_of(MatmulAllReduce, point))


READERS = [
    CallReader(
        ("MatmulAllReduce", "QuantMatmulAllReduce", "WeightQuantMatmulAllReduce"),
        (*_INPUTS, *_COMM_SCALES),
        ("y",),
        _read,
        {"npu_mm_all_reduce_base": {}},
        _from_atk,
    ),
    CallReader(
        (MatmulAllReduceAddRmsNorm.name, *MatmulAllReduceAddRmsNorm.other_names),
        ("x1", "x2", "bias", "residual", "gamma", "antiquant_scale", "antiquant_offset", "dequant_scale"),
        ("y", "norm"),
        _read_with_norm,
        {entry: {} for entry in entries_of([MatmulAllReduceAddRmsNorm])},
        _from_atk,
    ),
]
