"""The local quantised matmuls that a cascade is made of, in the modes that the fused operators have."""

from collections.abc import Iterator

from torch import Tensor

from mc2_harness.devices.cpu_kernels import checks
from mc2_harness.devices.cpu_kernels.quantised import AntiquantProduct, GivenTensor, Operands
from mc2_harness.tensors.formats import FP32, PACKED_SCALE


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    scale_dtype: int | None = None,
    group_sizes: list[int] | None = None,
    y_scale: Tensor | None = None,
) -> Iterator[Tensor]:
    """A bias comes before the scales if it is int32 or the scale is packed, and otherwise after them."""
    checks.absent("on the cpu device", offset=offset, y_scale=y_scale)
    if output_dtype is None:
        raise checks.Refusal("output_dtype is needed, as the cpu device has no int8 output")
    row_scale = GivenTensor("pertoken_scale", pertoken_scale, pertoken_scale_dtype)
    column_scale = GivenTensor("scale", scale, scale_dtype)
    first, second = GivenTensor("x1", x1, x1_dtype), GivenTensor("x2", x2, x2_dtype)
    operands = Operands(first, second, row_scale, column_scale, bias, group_sizes)
    product = operands.product(float_bias_first=scale.element_size() == 8)
    y = product.new_output(checks.named_format("output_dtype", output_dtype, checks.WIDE_FLOATS).stored)
    yield y
    product.fill(y)


def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: int | None = None,
) -> Iterator[Tensor]:
    """x @ ((weight + antiquant_offset) * antiquant_scale) + bias."""
    checks.absent("on the cpu device", quant_scale=quant_scale, quant_offset=quant_offset)
    checks.one_of("inner_precise", inner_precise, 0)
    checks.dimensions("x", x, 2)
    stored = GivenTensor("weight", weight, weight_dtype)
    product = AntiquantProduct(x, stored, bias, antiquant_scale, antiquant_offset, antiquant_group_size)
    product.check_bias((product.x1_format, FP32))
    y = product.new_output(x.dtype)
    yield y
    product.fill(y)


def npu_trans_quant_param(scale: Tensor) -> Tensor:
    """Packs fp32 scales into the int64 form that the matmuls take."""
    return PACKED_SCALE.encode(scale)


def npu_format_cast(
    input: Tensor, acl_format: int, *, customize_dtype: int | None = None, input_dtype: int | None = None
) -> Tensor:
    """The cpu has one layout."""
    return input
