"""The MatmulAllReduce family: one entry, whose arguments choose the mode."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mc2_harness.devices.cpu_kernels import checks, tiling
from mc2_harness.devices.cpu_kernels.checks import FP8, HALF, MAX_AXIS, WIDE_FLOATS, absent, one_of, require
from mc2_harness.devices.cpu_kernels.products import Product, plain_product
from mc2_harness.devices.cpu_kernels.quantised import AntiquantProduct, GivenTensor, Operands, ScaledProduct
from mc2_harness.tensors.formats import FP32, INT8, INT32, MX_BLOCK
from op_class.all_reduce.cpu_lossy_sums import Fp8Wire, Int8Wire, Wire, lossy_all_reduce_rows


def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    x3: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    comm_quant_scale_1: Tensor | None = None,
    comm_quant_scale_2: Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
    group_sizes: list[int] | None = None,
    y_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    dequant_scale_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    comm_quant_mode: int = 0,
    comm_mode: str | None = None,
) -> Iterator[Tensor]:
    """Sums (x1 @ x2 + bias + x3) over the ranks."""
    group = checks.communicator(hcom, comm_mode=comm_mode)
    one_of("reduce_op", reduce_op, "sum")
    one_of("comm_turn", comm_turn, 0)
    one_of("comm_quant_mode", comm_quant_mode, 0, 1)
    checks.dimensions("x1", x1, 2, 3)
    weight = GivenTensor("x2", x2, x2_dtype)
    comm_scales = {"comm_quant_scale_1": comm_quant_scale_1, "comm_quant_scale_2": comm_quant_scale_2}
    antiquant = {
        "antiquant_scale": antiquant_scale,
        "antiquant_offset": antiquant_offset,
        "antiquant_group_size": antiquant_group_size or None,
    }
    if x1.element_size() == 1:
        absent("with a quantised x1", **antiquant)
        row_scale = GivenTensor("pertoken_scale", pertoken_scale, pertoken_scale_dtype)
        column_scale = GivenTensor("dequant_scale", dequant_scale, dequant_scale_dtype)
        operands = Operands(
            GivenTensor("x1", x1, x1_dtype), weight, row_scale, column_scale, bias, group_sizes
        )
        product = operands.product(float_bias_first=True)
        _check_quantised(product)
        dtype = _dequantised_dtype(product, column_scale.needed(), comm_quant_scale_1, y_dtype)
    else:
        absent(
            "unless x1 is quantised",
            dequant_scale=dequant_scale,
            pertoken_scale=pertoken_scale,
            **comm_scales,
        )
        dtype = x1.dtype
        if x2.element_size() == 1:
            product = AntiquantProduct(
                x1, weight, bias, antiquant_scale, antiquant_offset, antiquant_group_size
            )
            product.check_bias((product.x1_format,))
        else:
            absent("unless x2 is quantised", **antiquant)
            product = plain_product(x1, x2, bias)
    y = product.new_output(dtype)
    if x3 is not None:
        checks.shaped("x3", x3, y.shape)
        require(x3.dtype == dtype, f"x3 must have the output's dtype {dtype}, not {x3.dtype}")
    wire = _fp8_wire(product, comm_scales) if comm_quant_mode else _int8_wire(y, comm_scales)
    yield y

    term_dtype = torch.float32 if comm_quant_mode else dtype
    addend = None if x3 is None else x3.flatten(0, -2)

    def term(rows: tiling.Rows) -> Tensor:
        # As on A2, x3 joins a product that is already rounded.
        rounded = product.rows(rows).to(term_dtype)
        return rounded if addend is None else rounded.add_(addend[rows])

    if wire is None:
        tiling.all_reduce_rows(term, y.flatten(0, -2), product.tile_count(), group)
    else:
        lossy_all_reduce_rows(term, y.flatten(0, -2), product.tile_count(), group, wire)


def _check_quantised(product: Product) -> None:
    element = product.x1_format
    require(element.is_float or element is INT8, f"x1 cannot be {element.name}")
    checks.documented(element is product.x2_format, "x1 and x2 must have one dtype")
    product.check_bias((FP32,) if element.is_float else (INT32,))
    checks.documented_range("k", product.k, 1, MAX_AXIS)
    if not product.x2_transposed:
        checks.documented_range("n", product.n, 1, MAX_AXIS)
    if element.bits == 4:
        checks.documented(
            tiling.ceil_div(product.k, MX_BLOCK) % 2 == 0, "fp4 needs an even number of MX blocks"
        )


def _dequantised_dtype(
    product: Product, scale: Tensor, comm_scale: Tensor | None, y_dtype: int | None
) -> torch.dtype:
    if product.x1_format.is_float:
        if y_dtype is None:
            raise checks.Refusal(f"y_dtype is needed with {product.x1_format.name} inputs")
        return checks.named_format("y_dtype", y_dtype, WIDE_FLOATS).stored
    if comm_scale is not None:
        return checks.typed("comm_quant_scale_1", comm_scale, HALF).stored
    return torch.bfloat16 if scale.dtype == torch.bfloat16 else torch.float16


def _int8_wire(y: Tensor, comm_scales: dict[str, Tensor | None]) -> Wire | None:
    if all(scale is None for scale in comm_scales.values()):
        return None
    scales = [checks.given(name, scale, "with the other comm scale") for name, scale in comm_scales.items()]
    for name, scale in zip(comm_scales, scales, strict=True):
        checks.shaped(name, scale, y.shape[-1:], (1, y.shape[-1]))
        require(scale.dtype == y.dtype, f"{name} must have the output's dtype {y.dtype}, not {scale.dtype}")
    return Int8Wire(*scales)


def _fp8_wire(product: Product, comm_scales: dict[str, Tensor | None]) -> Wire:
    absent("with comm_quant_mode=1", **comm_scales)
    require(product.x1_format in FP8, f"comm_quant_mode=1 needs fp8 inputs, not {product.x1_format.name}")
    checks.documented(isinstance(product, ScaledProduct), "comm_quant_mode=1 takes no per-block or MX scales")
    return Fp8Wire(product.x1_format, product.n)
