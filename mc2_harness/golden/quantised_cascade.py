"""The device's own quantised matmuls, with their arguments brought into the forms that they take."""

from functools import cache

import torch
from torch import Tensor

from mc2_harness.devices.device import Device
from mc2_harness.golden.values import Value
from mc2_harness.tensors.formats import BF16, E8M0, FP32, INT4, INT8, PACKED_SCALE, Format


def quant_matmul(
    device: Device,
    left: Value,
    right: Value,
    out: Format,
    scales: tuple[Value | None, Value],
    bias: Value | None,
) -> Tensor:
    left_scale, right_scale = scales
    if not len(left.data):  # An expert may have no rows, and the kernel refuses that.
        return left.data.new_empty((*left.data.shape[:-1], _columns(right)), dtype=out.stored)
    if left_scale and left_scale.block and right_scale.block:
        return _block_matmul(device, left, right, out, left_scale, right_scale)
    if right.format is INT4:
        # Its int4 form wants eight values to an int32, and so a K that is a multiple of 8.
        left, right = (_as_int8(each) if each.format is INT4 else each for each in (left, right))
    per_column = right_scale.data.flatten()
    if right_scale.format is BF16 and out is not BF16:
        per_column = per_column.float()
    keywords = _codes(x1=left, x2=right)
    if left_scale:
        keywords["pertoken_scale"] = left_scale.data.flatten()
    # It adds a float bias before a packed scale, but after any other.
    scales_bias_itself = bias is None or not bias.format.is_float or right_scale.format is PACKED_SCALE
    if bias and scales_bias_itself:
        keywords["bias"] = bias.data
    dtype = out.stored if scales_bias_itself else FP32.stored
    multiply = device.find_kernel("npu_quant_matmul")
    product: Tensor = multiply(
        left.data.flatten(0, -2), right.data, per_column, output_dtype=dtype, **keywords
    )
    if bias and not scales_bias_itself:
        term = bias.data.float() * per_column
        product = (product + (term * left_scale.data.reshape(-1, 1) if left_scale else term)).to(out.stored)
    return torch.unflatten(product, 0, left.data.shape[:-1])


def _block_matmul(
    device: Device, left: Value, right: Value, out: Format, left_scale: Value, right_scale: Value
) -> Tensor:
    assert left_scale.block is not None
    assert right_scale.block is not None
    left, right = _without_offset(left), _without_offset(right)
    (height, depth), (_, width) = left_scale.block, right_scale.block
    keywords = _codes(x1=left, x2=right, scale=right_scale, pertoken_scale=left_scale)
    keywords |= {"output_dtype": out.stored, "group_sizes": [height, width, depth]}
    multiply = device.find_kernel("npu_quant_matmul")
    # It wants the scales to lie as their weight does, and MX scales are always drawn transposed.
    columns = right_scale.data
    if not _is_transposed(right):
        columns = in_row_major_order(columns)

    def product(rows: Tensor, scales: Tensor) -> Tensor:
        result: Tensor = multiply(rows, right.data, columns, pertoken_scale=scales, **keywords)
        return result

    if left.data.ndim == 2:
        return product(left.data, in_row_major_order(left_scale.data))
    batches, rows, _ = left.data.shape
    scales = left_scale.data.expand(
        batches, *left_scale.data.shape[-3 if left_scale.format is E8M0 else -2 :]
    )
    if rows % height:  # a block must not span two batches
        return torch.stack([product(*batch) for batch in zip(left.data, scales, strict=True)])
    return torch.unflatten(product(left.data.flatten(0, 1), scales.flatten(0, 1)), 0, (batches, rows))


def weight_quant_matmul(
    device: Device, left: Value, right: Value, scale: Value, offset: Value | None
) -> Tensor:
    if right.format is INT4:
        # It has no int4 form that every chip takes.
        right = _as_int8(right)
    keywords = _codes(weight=right)
    if scale.block and scale.block[0]:
        keywords["antiquant_group_size"] = scale.block[0]
    multiply = device.find_kernel("npu_weight_quant_batchmatmul")
    product: Tensor = multiply(
        left.data.flatten(0, -2), right.data, scale.data, offset and offset.data, **keywords
    )
    return torch.unflatten(product, 0, left.data.shape[:-1])


def widened(x: Value, dtype: torch.dtype) -> Tensor:
    """The values of an input, in their logical shape. Formats that torch lacks go through a table."""
    if x.format.code is None:
        return x.data.to(dtype)
    codes = x.data.view(torch.uint8)
    values = _values_of_each_byte(x.format, dtype, codes.device).index_select(0, codes.flatten().int())
    # An input keeps its MX scales in pairs, on an axis of their own.
    is_paired = x.format is E8M0 and codes.ndim > 2 and codes.shape[-1] == 2
    return values.view(*codes.shape, values.shape[-1]).flatten(-3 if is_paired else -2)


def in_row_major_order(tensor: Tensor) -> Tensor:
    """torch_npu also reads the stride of an axis of length 1, which `contiguous` leaves as it is."""
    return tensor.flatten().view(tensor.shape)


def _without_offset(x: Value) -> Value:
    """torch_npu doubles a 4-bit tensor's sizes but not its offset, so that must be 0."""
    return x.map(Tensor.clone) if x.format.bits == 4 and x.data.storage_offset() else x


def _is_transposed(matrix: Value) -> bool:
    """As torch_npu sees it. To torch, a single transposed column is contiguous too."""
    return matrix.data.stride() == (1, len(matrix.data))


def _columns(weight: Value) -> int:
    is_packed = weight.format.bits == 4 and not _is_transposed(weight)
    return weight.data.shape[-1] * (2 if is_packed else 1)


def _as_int8(x: Value) -> Value:
    """It is packed along its contiguous axis."""
    transposed = _is_transposed(x)
    return Value(widened(x.map(Tensor.t), torch.int8).t() if transposed else widened(x, torch.int8), INT8)


@cache
def _values_of_each_byte(number_format: Format, dtype: torch.dtype, device: torch.device) -> Tensor:
    return number_format.decode(torch.arange(256).to(torch.uint8)[:, None]).to(dtype).to(device)


def _codes(**arguments: Value) -> dict[str, object]:
    return {f"{name}_dtype": value.format.code for name, value in arguments.items() if value.format.code}
