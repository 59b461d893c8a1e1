"""Rows of this family from profiles, ATK's cases, captures and models."""

from collections.abc import Iterator

from mc2_harness.op_interface.points import cells_of
from mc2_harness.op_interface.seen_calls import CallReader, ModelStep, Row, SeenCall
from op_class.common import PLAIN
from op_class.gather_scatter.all_gather import AllGatherMatmul
from op_class.gather_scatter.all_gather_batches import AllGatherQuantBatchMatMul
from op_class.gather_scatter.all_gather_v2 import AllGatherMatmulV2
from op_class.gather_scatter.reduce_scatter import MatmulReduceScatter
from op_class.gather_scatter.reduce_scatter_v2 import MatmulReduceScatterV2
from op_class.parts.seen_products import (
    Cells,
    SeenProduct,
    apply_test_options,
    listed_cells,
    rows_ratio,
    transposed_unless_k,
)

_INPUTS = ("x1", "x2", "bias", "x1_scale", "x2_scale", "quant_scale")
_SECOND_VERSIONS = ("v2", AllGatherMatmulV2.entry, MatmulReduceScatterV2.entry)


def _is_v2(call: SeenCall) -> bool:
    return (
        any(mark in call.name.lower() for mark in _SECOND_VERSIONS) or call.need("x1", 2).dtype not in PLAIN
    )


def _cells(call: SeenCall) -> Cells:
    product = SeenProduct(call)
    if not _is_v2(call):
        return product.cells(takes_bias=False)
    is_plain = product.x1.dtype in PLAIN
    cells = product.cells() | {"outdtype": product.output_dtype(product.x1.dtype if is_plain else "fp16")}
    if is_plain:
        return cells
    rows, columns = call.get("x1_scale"), call.need("x2_scale", 1, 2, 3)
    cells |= {"per_block_flag": product.blocking(rows) == "per_block"}
    return cells | product.scale_cells(("x1scale", "x2scale"), rows, columns)


def _read_gather(call: SeenCall) -> Row:
    ranks = call.ranks(rows_ratio(call.outputs.get("y"), call.get("x1")))
    gathered = call.outputs.get("gather_out")
    is_returned = (
        bool(gathered and all(gathered.shape)) if call.outputs else call.setting("gather_output", True)
    )
    cells = {"world_size": ranks, **_cells(call), "gather_output": is_returned}
    return Row(AllGatherMatmulV2 if _is_v2(call) else AllGatherMatmul, cells)


def _read_scatter(call: SeenCall) -> Row:
    cells = {"world_size": call.ranks(rows_ratio(call.get("x1"), call.outputs.get("y"))), **_cells(call)}
    return Row(MatmulReduceScatterV2 if _is_v2(call) else MatmulReduceScatter, cells)


def _read_batches(call: SeenCall) -> Row:
    """This operator's cell has x2's logical shape."""
    product, rows = SeenProduct(call), call.get("pertoken_scale")
    x2, bias = product.x2._replace(shape=(product.k, product.n)), call.get("bias")
    cells = {
        "world_size": call.ranks(),
        **listed_cells(*filter(None, (product.x1, x2, bias))),
        "is_bias": bool(bias),
        "is_trans": product.is_transposed,
        "is_pertoken_scale": bool(rows),
        **product.scale_cells(("pertoken_scale", "dequant_scale"), rows, call.need("scale", 1)),
        "output_dtype": call.setting("output_dtype", "fp16"),
    }
    return Row(
        AllGatherQuantBatchMatMul,
        cells | {name: call.setting(name) for name in ("gather_axis", "gather_output")},
    )


def _from_atk(call: SeenCall) -> None:
    apply_test_options(call)
    transposed_unless_k(call)
    product, bias = SeenProduct(call), call.get("bias")
    if bias and (bias.range == (0, 0) or bias.shape != (product.n,)):
        call.put("bias", None)
    call.put("quant_scale", None)
    call.setting("comm_mode")  # The chip decides it.
    has_row_scale, is_packed = call.setting("use_x1_scale", True), call.setting("use_int64")
    if product.x1.dtype in PLAIN or not has_row_scale:
        call.put("x1_scale", None)
    if product.x1.dtype in PLAIN:
        call.put("x2_scale", None)
        # The output has x1's dtype, whatever these say.
        call.settle(y_dtype=None, outputDtype=None)
    elif is_packed and product.output_dtype("fp16") == "fp16":
        call.put("x2_scale", call.need("x2_scale", 1, 2)._replace(dtype="int64"))
    elif is_packed:
        call.note("dropped useInt64: a packed scale gives only fp16")


def _gather_from_atk(call: SeenCall) -> None:
    """In the first version's files, x1 holds the rows of all ranks."""
    _from_atk(call)
    if not _is_v2(call):
        x1, ranks = call.need("x1", 2), call.ranks(needed=True) or 1
        call.put("x1", x1._replace(shape=(x1.shape[0] // ranks or x1.shape[0], x1.shape[1])))


def model_rows(step: ModelStep) -> Iterator[tuple[str, Row]]:
    """With sequence parallelism, each rank holds its share of the tokens between the layers."""
    own = -(-step.tokens // step.tp)
    point = {"ranks": step.tp, "dtype": step.dtype, "transposed": True}
    for op, layers, rows in (
        (AllGatherMatmul, step.column_parallel, own),
        (MatmulReduceScatter, step.row_parallel, own * step.tp),
    ):
        for layer, (k, n) in layers.items():
            yield layer, Row(op, cells_of(op, point | {"m": rows, "k": k, "n": n}))


READERS = [
    # No source gives the order of its inputs in a profile.
    CallReader((), (), (), _read_batches, {AllGatherQuantBatchMatMul.entry: {}}),
    CallReader(
        ("AllGatherMatmul",),
        _INPUTS,
        ("y", "gather_out", "amax_out"),
        _read_gather,
        {entry: {"input": "x1"} for entry in (AllGatherMatmul.entry, AllGatherMatmulV2.entry)},
        _gather_from_atk,
    ),
    CallReader(
        ("MatmulReduceScatter",),
        _INPUTS,
        ("y", "amax_out"),
        _read_scatter,
        {entry: {"input": "x1"} for entry in (MatmulReduceScatter.entry, MatmulReduceScatterV2.entry)},
        _from_atk,
    ),
]
