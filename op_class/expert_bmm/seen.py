"""Rows of this family from profiles and captures."""

from collections.abc import Callable

from mc2_harness import Operator
from mc2_harness.op_interface.seen_calls import CallReader, NoRow, Row, SeenCall, SeenTensor
from mc2_harness.tensors.specs import swapped
from op_class.expert_bmm.operators import AlltoAllAllGatherBatchMatMul
from op_class.expert_bmm.reduce_scatter import BatchMatMulReduceScatterAlltoAll
from op_class.parts.seen_products import Cells, listed_cells


def _tensors(call: SeenCall) -> tuple[SeenTensor, SeenTensor, SeenTensor]:
    if "y" not in call.outputs or len(call.outputs["y"].shape) != 3:
        raise NoRow("only the shape of its output would show its EP and TP sizes")
    return call.need("x", 3), call.need("weight", 3), call.outputs["y"]


def _cells(
    call: SeenCall, weight: SeenTensor, is_transposed: bool, ep: int, tp: int, shard_type: int
) -> Cells:
    """The cell has the weight's logical shape."""
    bias = call.get("bias")
    weight = weight._replace(shape=swapped(weight.shape)) if is_transposed else weight
    cells = {"world_size": call.ranks(ep * tp), "ep_size": ep, "tp_size": tp, "shard_type": shard_type}
    listed = listed_cells(*filter(None, (call.get("x"), weight, bias)))
    return {**cells, **listed, "is_bias": bool(bias), "is_trans": is_transposed}


def _captured_cells(call: SeenCall) -> Cells:
    weight, (ep, tp) = (
        call.need("weight", 3),
        (call.setting(f"group_{kind}_worldsize") for kind in ("ep", "tp")),
    )
    cells = _cells(call, weight, False, ep, tp, call.setting("shard_type", 0)) | {
        "is_trans": weight.transposed
    }
    return cells | {column: call.setting(column) for column in ("ep_ranks_list", "tp_ranks_list")}


def _read_exchange_first(call: SeenCall) -> Row:
    """x is [E,C,H/tp] or [E,C/tp,H], and y [E/ep,ep*C,M/tp]."""
    if call.is_captured:
        settings = {
            name: call.setting(name) for name in ("act_type", "need_allgather_out", "need_activation_feature")
        }
        return Row(AlltoAllAllGatherBatchMatMul, _captured_cells(call) | settings)
    x, weight, y = _tensors(call)
    is_transposed, ep = weight.shape[2] != y.shape[2], x.shape[0] // y.shape[0]
    by_columns, by_rows = weight.shape[1 + is_transposed] // x.shape[2], y.shape[1] // (ep * x.shape[1])
    call.note("assumed no activation, which a profile does not show")
    cells = _cells(call, weight, is_transposed, ep, max(by_columns, by_rows), int(by_rows > 1))
    return Row(AlltoAllAllGatherBatchMatMul, cells | {"need_allgather_out": "gathered" in call.outputs})


def _read_matmul_first(call: SeenCall) -> Row:
    """x is [E/ep,ep*C,M/tp], and y [E,C,H/tp] or [E,C/tp,H]."""
    if call.is_captured:
        return Row(BatchMatMulReduceScatterAlltoAll, _captured_cells(call))
    x, weight, y = _tensors(call)
    is_transposed, ep = weight.shape[1] != x.shape[2], y.shape[0] // x.shape[0]
    by_columns, by_rows = weight.shape[2 - is_transposed] // y.shape[2], x.shape[1] // (ep * y.shape[1])
    cells = _cells(call, weight, is_transposed, ep, max(by_columns, by_rows), int(by_rows > 1))
    return Row(BatchMatMulReduceScatterAlltoAll, cells)


_INPUTS = ("x", "weight", "bias")
_READS: dict[type[Operator], Callable[[SeenCall], Row]] = {
    AlltoAllAllGatherBatchMatMul: _read_exchange_first,
    BatchMatMulReduceScatterAlltoAll: _read_matmul_first,
}
READERS = [
    CallReader((op.name,), _INPUTS, ("y", "gathered", "feature"), read, {op.entry: {}})
    for op, read in _READS.items()
]
