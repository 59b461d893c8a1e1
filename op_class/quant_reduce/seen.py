"""Rows of this family from profiles, ATK's cases and captures."""

from mc2_harness.op_interface.seen_calls import CallReader, Row, SeenCall, plain_dtype
from op_class.parts.quant_formats import operand_range
from op_class.parts.seen_products import Cells, rows_ratio, tensor_cells
from op_class.quant_reduce.operators import QuantAllReduce, QuantReduceScatter


def _cells(call: SeenCall) -> Cells:
    x, output = call.need("x", 2, 3), call.outputs.get("y")
    return {
        **tensor_cells("input_tensor", x, operand_range(x.dtype)),
        **tensor_cells("scales", call.need("scales", 2, 3, 4), (0.1, 2)),
        "reduce_op": call.setting("reduce_op", "sum"),
        "outdtype": output.dtype
        if output
        else plain_dtype(call.setting("output_dtype", "bf16", matters=True)),
    }


def _read_all_reduce(call: SeenCall) -> Row:
    return Row(QuantAllReduce, {"world_size": call.ranks(), **_cells(call)})


def _read_reduce_scatter(call: SeenCall) -> Row:
    ranks = call.ranks(rows_ratio(call.get("x"), call.outputs.get("y")))
    return Row(QuantReduceScatter, {"world_size": ranks, **_cells(call)})


READERS = [
    CallReader(("QuantAllReduce",), ("x", "scales"), ("y",), _read_all_reduce, {QuantAllReduce.entry: {}}),
    CallReader(
        ("QuantReduceScatter",), ("x", "scales"), ("y",), _read_reduce_scatter, {QuantReduceScatter.entry: {}}
    ),
]
