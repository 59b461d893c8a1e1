"""Rows of this family from profiles, captures and models."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mc2_harness.op_interface.seen_calls import CallReader, ModelStep, Row, SeenCall, SeenTensor, plain_dtype
from op_class.all_to_all_v.base import RoutedMatmul
from op_class.all_to_all_v.operators import AlltoAllvGroupedMatMul, GroupedMatMulAlltoAllv
from op_class.all_to_all_v.quantised import AlltoAllvQuantGroupedMatMul, QuantGroupedMatMulAlltoAllv
from op_class.all_to_all_v.routing import Counts
from op_class.common import PLAIN
from op_class.parts.quant_formats import MX, PER_TENSOR
from op_class.parts.seen_products import Cells, apply_test_options, listed_cells, weight

_COUNTS = ("send_counts_tensor", "recv_counts_tensor")
_INPUTS = ("gmm_x", "gmm_weight", *_COUNTS, "mm_x", "mm_weight")
_SCALES = ("gmm_x_scale", "gmm_weight_scale", "mm_x_scale", "mm_weight_scale")
_QUANTISED_INPUTS = (*_INPUTS[:2], *_SCALES[:2], *_INPUTS[2:], *_SCALES[2:], "comm_quant_scale")


def _cells(call: SeenCall, counts_all_rows: bool) -> Cells:
    """With `counts_all_rows`, the cell of gmm_x has the rows of all ranks."""
    x, shared_x = call.need("gmm_x", 2), call.get("mm_x")
    weights, transposed = weight(call, "gmm_weight", x.shape[1], 3, call.setting("trans_gmm_weight"))
    counts = [each.shape[0] for each in map(call.get, _COUNTS) if each and each.shape]
    ranks = call.ranks(counts[0] / max(weights.shape[0], 1) if counts else None, needed=True) or 1
    if not call.is_captured:
        call.note("assumed a random routing")
    shared, shared_transposed = None, False
    if shared_x:
        flag = call.setting("trans_mm_weight")
        shared, shared_transposed = weight(call, "mm_weight", call.need("mm_x", 2).shape[1], 2, flag)
    if counts_all_rows:
        x = x._replace(shape=(max(x.shape[0], ranks) * ranks, x.shape[1]))
    return {
        "world_size": ranks,
        **listed_cells(x, weights, None, None, shared_x, shared),
        "trans_gmm_weight_flag": transposed,
        "trans_mm_weight_flag": shared_transposed,
        "mm_out_flag": bool(shared),
    }


def _read_exchange_first(call: SeenCall) -> Row:
    permuted = call.outputs.get("permute_out")
    is_returned = bool(permuted and all(permuted.shape)) or call.setting("permute_out_flag", False)
    cells = _cells(call, False) | {"permute_out_flag": is_returned}
    if call.need("gmm_x", 2).dtype in PLAIN:
        return Row(AlltoAllvGroupedMatMul, cells)
    return Row(
        AlltoAllvQuantGroupedMatMul, cells | _scale_cells(call, AlltoAllvQuantGroupedMatMul.mode_columns)
    )


def _read_matmul_first(call: SeenCall) -> Row:
    cells = _cells(call, True)
    if call.need("gmm_x", 2).dtype in PLAIN:
        return Row(GroupedMatMulAlltoAllv, cells)
    return Row(
        QuantGroupedMatMulAlltoAllv, cells | _scale_cells(call, QuantGroupedMatMulAlltoAllv.mode_columns)
    )


def _scale_cells(call: SeenCall, mode_columns: Sequence[str]) -> Cells:
    scales = [call.need(name, 1, 3, 4) for name in _SCALES[: 4 if call.get("mm_x") else 2]]
    is_mx = scales[0].dtype == "fp8_e8m0"
    outputs = [
        call.outputs[name].dtype if name in call.outputs else plain_dtype(call.setting(setting, "bf16"))
        for name, setting in (("y", "gmm_y_dtype"), ("mm_y", "mm_y_dtype"))
    ]
    cells: Cells = {
        "output_tensor_dtype": outputs,
        **dict.fromkeys(mode_columns, MX if is_mx else PER_TENSOR),
    }
    if not is_mx:
        cells["input_scales_shape"] = [list(each.shape) for each in scales]
        cells["input_scales_dtype"] = [each.dtype for each in scales]
        cells["input_scales_range"] = [each.range or (0.1, 1) for each in scales]
    return cells


def _from_atk(call: SeenCall) -> None:
    if apply_test_options(call)["no_shared_matmul"]:
        call.put("mm_x", None)
        call.put("mm_weight", None)


def _rerouted(held: str, operator: RoutedMatmul, by_rank: Sequence[Mapping[str, Any]]) -> RoutedMatmul:
    """`held` is the argument that counts a rank's own tokens by their experts."""
    counts = np.array([each[held] for each in by_rank], np.int64).reshape(len(by_rank), len(by_rank), -1)

    def draw_counts(*_: object) -> Counts:
        return counts

    captured = type(
        type(operator).__name__, (type(operator),), {"draw_counts": draw_counts, "__module__": __name__}
    )
    rerouted: RoutedMatmul = captured.model_construct(**dict(operator))  # type: ignore[attr-defined]
    return rerouted


def model_rows(step: ModelStep) -> Iterator[tuple[str, Row]]:
    if not (experts := step.experts):
        return
    own = -(-step.tokens // step.ep)
    for layer, read, k, n in (
        ("experts_up", _read_exchange_first, step.hidden, 2 * experts.intermediate),
        ("experts_down", _read_matmul_first, experts.intermediate, step.hidden),
    ):
        shapes = {"gmm_x": (own * experts.top_k, k), "gmm_weight": (experts.routed // step.ep, k, n)}
        if width := experts.shared_intermediate:
            k2, n2 = (step.hidden, 2 * width) if layer == "experts_up" else (width, step.hidden)
            shapes |= {"mm_x": (own, k2), "mm_weight": (k2, n2)}
        tensors = {name: SeenTensor(shape, step.dtype, transposed=False) for name, shape in shapes.items()}
        yield layer, read(SeenCall(layer, tensors, {}, step.ep))


def _reader(op: type[RoutedMatmul], inputs: tuple[str, ...]) -> CallReader:
    is_exchange_first = issubclass(op, AlltoAllvGroupedMatMul)
    read, held = (
        (_read_exchange_first, "send_counts") if is_exchange_first else (_read_matmul_first, "recv_counts")
    )
    outputs = ("y", "mm_y", "permute_out")
    return CallReader(
        (op.name,), inputs, outputs, read, {op.entry: {}}, _from_atk, (held,), partial(_rerouted, held)
    )


READERS = [
    _reader(AlltoAllvGroupedMatMul, _INPUTS),
    _reader(GroupedMatMulAlltoAllv, _INPUTS),
    _reader(AlltoAllvQuantGroupedMatMul, _QUANTISED_INPUTS),
    _reader(QuantGroupedMatMulAlltoAllv, _QUANTISED_INPUTS),
]
