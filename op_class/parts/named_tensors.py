"""Inputs that have three columns of their own: `name`_shape, `name`_dtype and `name`_range."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from mc2_harness import ColumnError, Operator
from mc2_harness.cases.columns import Dtype, Integer, Range, Shape
from mc2_harness.tensors.formats import E8M0, FORMATS, PACKED_SCALE
from mc2_harness.tensors.specs import Role, TensorSpec, swapped
from op_class.common import require


def _none_if_unreadable(cell: object, read: ValidatorFunctionWrapHandler) -> object:
    try:
        return read(cell)
    except ValidationError:
        return None


# The cells of a tensor that is switched off may hold anything. They are checked once it is in use.
_Spare = WrapValidator(_none_if_unreadable)
SpareShape = Annotated[Shape | None, _Spare]
SpareDtype = Annotated[Dtype | None, _Spare]
SpareRange = Annotated[Range | None, _Spare]
SpareInteger = Annotated[Integer | None, _Spare]


@dataclass(frozen=True)
class TensorCells:
    """The three cells of one input. `shape` is the stored shape."""

    name: str
    shape: tuple[int, ...] | None
    dtype: str | None
    range: tuple[float, float] | None = (1, 1)

    @classmethod
    def of(cls, row: Operator, name: str) -> "TensorCells":
        return cls(name, *(getattr(row, f"{name}_{part}") for part in ("shape", "dtype", "range")))

    def spec(self, role: Role, transposed: bool = False, **more: Any) -> TensorSpec:
        name, shape, dtype, value_range = self.name, self.shape, self.dtype, self.range
        if shape is None:
            raise ColumnError(f"{name}_shape", f"{name} is in use: expected a shape such as [128]")
        if dtype is None:
            raise ColumnError(f"{name}_dtype", f"{name} is in use: expected a dtype such as fp32")
        number_format = PACKED_SCALE if role is Role.SCALE and dtype == "int64" else FORMATS[dtype]
        if number_format is E8M0:
            # Its values come from its operand, and its last axis only pairs them up.
            shape, value_range = (*shape[:-2], prod(shape[-2:])), (1, 2)
        if value_range is None:
            raise ColumnError(f"{name}_range", f"{name} is in use: expected a range such as (0,1)")
        logical = swapped(shape) if transposed else shape
        return TensorSpec(
            name, role, logical, number_format, value_range, transposed and len(shape) > 1, **more
        )

    def require_shape(self, *legal: Sequence[int], hint: str = "") -> None:
        found = list(self.shape or ())
        expected = " or ".join(dict.fromkeys(str(list(shape)) for shape in legal))
        message = f"{self.name} is {found}, expected {expected}{hint}"
        require(found in map(list, legal), f"{self.name}_shape", message)


def named_cells(name: str, shape: Sequence[int], dtype: str, value_range: object) -> dict[str, object]:
    return {f"{name}_shape": list(shape), f"{name}_dtype": dtype, f"{name}_range": value_range}


def require_dtype(spec: TensorSpec, legal: Sequence[str], column: str = "", hint: str = "") -> None:
    message = f"{spec.name} is {spec.format.name}, expected {' or '.join(legal)}{hint}"
    require(spec.format.name in legal, column or f"{spec.name}_dtype", message)


def dtype_codes(**arguments: TensorSpec | None) -> dict[str, object]:
    """The keywords that name the formats which torch lacks."""
    return {
        f"{name}_dtype": spec.format.code for name, spec in arguments.items() if spec and spec.format.code
    }
