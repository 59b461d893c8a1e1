"""Checks that the operators with several weights share."""

from collections.abc import Callable
from typing import Any

from mc2_harness import ColumnError
from mc2_harness.op_interface.limits import Limit
from mc2_harness.tensors.specs import TensorSpec
from op_class.common import PLAIN, require

MAX_AXIS = 65535


def require_axes(spec: TensorSpec, axes: str, column: str = "input_tensor_shape") -> None:
    """`axes` names them, as in "M,K"."""
    require(
        len(spec.shape) == axes.count(",") + 1,
        column,
        f"{spec.name} has {len(spec.shape)} axes, expected [{axes}]",
    )


def require_one_dtype(first: TensorSpec, *others: TensorSpec, column: str = "input_tensor_dtype") -> None:
    dtype = first.format.name
    require(dtype in PLAIN, column, f"{first.name} is {dtype}, expected {', '.join(PLAIN)}")
    for other in others:
        if other.format is not first.format:
            raise ColumnError(column, f"{first.name} is {dtype} but {other.name} is {other.format.name}")


def require_bias_dtype(x: TensorSpec, bias: TensorSpec, column: str = "input_tensor_dtype") -> None:
    legal = dict.fromkeys((x.format.name, "fp32"))
    require(
        bias.format.name in legal, column, f"the bias is {bias.format.name}, expected {' or '.join(legal)}"
    )


def bias_dtype(dtype: str) -> str:
    """The one that CANN documents for operands of this dtype."""
    return "fp32" if dtype == "bf16" else dtype


def bias_limit(operands: Callable[[Any], tuple[TensorSpec, TensorSpec | None]], **where: Any) -> Limit:
    """`operands` gives a case's first input and its bias."""

    def holds(op: object) -> bool:
        x, bias = operands(op)
        return not bias or bias.format.name == bias_dtype(x.format.name)

    return Limit("the bias is fp32 for bf16 inputs, and fp16 for fp16 inputs", holds, **where)
