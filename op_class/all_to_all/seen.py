"""Rows of this family from profiles, ATK's cases and captures."""

from mc2_harness.op_interface.seen_calls import CallReader, NoRow, Row, SeenCall
from mc2_harness.tensors.specs import swapped
from op_class.all_to_all.operators import AlltoAllMatmul, MatmulAlltoAll
from op_class.all_to_all.quantised import AlltoAllQuantMatmul, QuantMatmulAlltoAll
from op_class.common import PLAIN
from op_class.parts.quant_formats import DYNAMIC, E4M3, E5M2, MX, PER_CHANNEL, PER_TOKEN
from op_class.parts.seen_products import Cells, SeenProduct, apply_test_options, rows_ratio, unpacked

_INPUTS = ("x1", "x2", "bias", "x1_scale", "x2_scale", "comm_scale", "x1_offset", "x2_offset")
_CODE_NUMBERS = {E5M2: 35, E4M3: 36}


def _read_matmul_first(call: SeenCall) -> Row:
    product = SeenProduct(call)
    cells = {"world_size": call.ranks(rows_ratio(call.outputs.get("y"), product.x1)), **product.cells()}
    if product.x2.dtype in PLAIN:
        return Row(MatmulAlltoAll, cells)
    return Row(QuantMatmulAlltoAll, cells | _quantised_cells(product))


def _quantised_cells(product: SeenProduct) -> Cells:
    call, x1 = product.call, product.x1
    rows, columns, bias = call.get("x1_scale"), call.need("x2_scale", 1, 3), call.get("bias")
    is_mx = product.blocking(rows) == "mx"
    # Without a word of it, the output has the dtype of x1 or of the bias, as in ATK's executors.
    usual = x1.dtype if x1.dtype in PLAIN else "fp16" if bias and bias.dtype == "fp16" else "bf16"
    mode = MX if is_mx else DYNAMIC if x1.dtype in PLAIN else PER_TOKEN
    cells: Cells = {
        "output_dtype": product.output_dtype(usual),
        "x1_quant_mode": call.setting("x1_quant_mode") or mode,
        "x2_quant_mode": call.setting("x2_quant_mode") or (MX if is_mx else PER_CHANNEL),
    }
    if mode == DYNAMIC:
        cells["is_x1_scale"] = bool(rows)
    if mode == DYNAMIC and product.x2.dtype in _CODE_NUMBERS:
        codes = call.setting("x1_quant_dtype", E5M2, matters=True)
        cells["x1_quant_dtype"] = _CODE_NUMBERS.get(codes, codes)
    return cells if is_mx else cells | product.scale_cells(("x1_scale", "x2_scale"), rows, columns)


def _read_exchange_first(call: SeenCall) -> Row:
    for name in ("x1", "x2"):
        call.put(name, unpacked(call.need(name, 2)))
    x1, x2, flag = call.need("x1", 2), call.need("x2", 2), call.setting("transpose_x2")
    shown = rows_ratio(x1, call.outputs.get("y")) or x2.shape[1 if flag else 0] / max(x1.shape[1], 1)
    ranks = call.ranks(shown, needed=True) or 1
    exchanged = call.outputs.get("all2all_out")
    is_returned = (
        bool(exchanged and all(exchanged.shape)) if call.outputs else call.setting("all2all_out_flag", True)
    )
    product = SeenProduct(call, ranks)
    cells = {"world_size": ranks, **product.cells(), "all2all_out_flag": is_returned}
    if x2.dtype in PLAIN:
        return Row(AlltoAllMatmul, cells)
    return Row(AlltoAllQuantMatmul, cells | _quantised_cells(product))


def _from_atk(call: SeenCall) -> None:
    apply_test_options(call)
    for theirs, ours in (("x", "x1"), ("weight", "x2")):
        call.put(ours, call.get(ours) or call.get(theirs))
    if call.setting("transpose_x1"):
        raise NoRow("x1 is transposed, which the operator does not take")
    if not call.setting("has_bias", True):
        call.put("bias", None)
    # The executors pass none of these.
    call.setting("allto_all_axes")
    for name in _INPUTS[-3:]:
        call.put(name, None)


def _exchange_from_atk(call: SeenCall) -> None:
    """These files write a plain x2 as [W*K,N], even if it is stored transposed."""
    _from_atk(call)
    x1, x2 = call.need("x1", 2), call.need("x2", 2)
    is_logical = x1.dtype in PLAIN or x2.shape[1] % max(x1.shape[1], 1)
    if call.setting("transpose_x2") and is_logical:
        call.put("x2", x2._replace(shape=swapped(x2.shape)))


READERS = [
    CallReader(
        ("MatmulAlltoAll", "QuantMatmulAlltoAll"),
        _INPUTS,
        ("y",),
        _read_matmul_first,
        {MatmulAlltoAll.entry: {}, QuantMatmulAlltoAll.entry: {}},
        _from_atk,
    ),
    CallReader(
        ("AlltoAllMatmul", "AlltoAllQuantMatmul"),
        _INPUTS,
        ("y", "all2all_out"),
        _read_exchange_first,
        {AlltoAllMatmul.entry: {}, AlltoAllQuantMatmul.entry: {}},
        _exchange_from_atk,
    ),
]
