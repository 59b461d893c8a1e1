"""Rows of GroupedMatMulAllReduce from profiles and captures."""

from itertools import count, takewhile

from mc2_harness.op_interface.seen_calls import CallReader, NoRow, Row, SeenCall, SeenTensor
from op_class.grouped_all_reduce.operators import GroupedMatMulAllReduce

_Lists = tuple[list[SeenTensor], list[SeenTensor], list[SeenTensor]]


def _captured_lists(call: SeenCall) -> _Lists:
    x, weights, biases = (
        list(filter(None, takewhile(bool, (call.get(f"{name}.{place}") for place in count()))))
        for name in ("x", "weight", "bias")
    )
    return x, weights, biases


def _profiled_lists(call: SeenCall) -> _Lists:
    """A profile has the three lists one after another. With a group_list, x is one tensor."""
    tensors = [tensor for name in list(call.tensors) if (tensor := call.get(name))]
    matrices = [each for each in tensors if len(each.shape) > 1]
    biases = [each for each in tensors if len(each.shape) == 1 and each.dtype != "int64"]
    is_cut = len(matrices) + len(biases) < len(tensors)
    first_weight = 1 if is_cut else len(matrices) // 2
    x, weights = matrices[:first_weight], matrices[first_weight:]
    is_stacked = (
        len(weights) > 1 and "second" not in call.outputs and len({each.shape[-1] for each in weights}) == 1
    )
    call.settle(split_item=is_cut + 2 * is_stacked)
    if is_cut:
        call.note("assumed groups of equal size")
        call.settle(group_list=[x[0].shape[0] * (place + 1) // len(weights) for place in range(len(weights))])
    return x, weights, biases


def _read(call: SeenCall) -> Row:
    x, weights, biases = _captured_lists(call) if call.is_captured else _profiled_lists(call)
    if not (x and weights):
        raise NoRow("its inputs are not a list of x and a list of weights")
    if (reduction := call.setting("reduce_op", "sum")) != "sum":
        raise NoRow(f"it has reduce_op={reduction!r}, and the cases have only 'sum'")
    ranks = call.ranks(needed=True) or 1
    # The cells have the K of all ranks together.
    cells: dict[str, object] = {
        "world_size": ranks,
        "x1_shape": [[*each.shape[:-1], each.shape[-1] * ranks] for each in x],
        "x2_shape": [[each.shape[0] * ranks, *each.shape[1:]] for each in weights],
        "bias_shape": [list(each.shape) for each in biases],
        "is_bias": bool(biases),
        "split_item": call.setting("split_item", 0),
        "group_list": call.setting("group_list"),
    }
    for kind, tensors in (("x1", x), ("x2", weights), ("bias", biases)):
        cells |= {f"{kind}_dtype": [each.dtype for each in tensors[:1]], f"{kind}_range": [(-1, 1)]}
    return Row(GroupedMatMulAllReduce, cells)


READERS = [
    CallReader((GroupedMatMulAllReduce.name,), (), ("y", "second"), _read, {GroupedMatMulAllReduce.entry: {}})
]
