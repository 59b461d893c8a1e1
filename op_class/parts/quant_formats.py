"""The quantised formats, with the ranges and scale shapes that suit them."""

from typing import Any

from torch import Tensor

from mc2_harness.tensors.specs import TensorSpec
from op_class.common import require
from op_class.parts.modes import rounded_up

E4M3, E5M2 = FP8 = ("fp8_e4m3fn", "fp8_e5m2")
BYTE_FLOATS = (*FP8, "hif8")
FP4 = ("fp4_e2m1", "fp4_e1m2")
# How torch_npu and CANN number the ways to quantise.
PER_TENSOR, PER_CHANNEL, PER_TOKEN, MX, DYNAMIC = 1, 2, 3, 6, 7
SCALE_DTYPES = ("fp32", "bf16", "uint64")
SCALE_FORMS = ("channel", "row", "tensor")


def operand_range(dtype: str) -> tuple[int, int]:
    return {"int8": (-128, 128), "int4": (-9, 8)}.get(dtype, (-4, 4))


def weight_scale_range(dtype: str) -> tuple[float, float]:
    """Keeps the longest product of `operand_range` within fp16."""
    return (0.0002, 0.001) if dtype == "int8" else (0.05, 0.2)


def column_scale_shapes(n: int) -> dict[str, tuple[int, ...]]:
    return dict(zip(SCALE_FORMS, ((n,), (1, n), (1,)), strict=True))


def form_of(shape: tuple[int, ...] | None, n: int) -> str:
    return next((form for form, legal in column_scale_shapes(n).items() if shape == legal), "tensor")


def require_whole_bytes(spec: TensorSpec) -> None:
    length = spec.stored_shape[-1]
    message = f"{spec.name} is {spec.format.name}, two to a byte, so its last axis must be even, not {length}"
    require(spec.format.bits != 4 or length % 2 == 0, "input_tensor_shape", message)


def as_stored(copy: Tensor, spec: TensorSpec) -> Tensor:
    """A kernel's copy of an input. torch_npu returns 4-bit values as int32, or in a dtype of their own."""
    is_packed = spec.format.bits == 4 and isinstance(copy, Tensor)
    return copy.view(spec.format.stored) if is_packed else copy


def with_even_packed_axes(choices: dict[str, Any]) -> dict[str, Any]:
    """Makes even the sizes along which 4-bit operands may be packed."""
    if choices["dtype"] in ("int4", *FP4):
        return choices | {"k": rounded_up(choices["k"], 2), "n": rounded_up(choices["n"], 2)}
    return choices
