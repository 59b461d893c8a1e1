"""What the operators share: the columns of the list layout, and the checks on one matrix product."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field

from mc2_harness import ColumnError, Operator
from mc2_harness.cases.columns import Dtypes, Ranges, Shapes, Switch
from mc2_harness.op_interface.extras import Extras
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.space import Point
from mc2_harness.tensors.formats import FORMATS, Format
from mc2_harness.tensors.specs import Role, TensorSpec, swapped

HALF = ("fp16", "bf16")
# CANN takes no fp32 here. We do, so that a kernel which quietly narrows it can be caught.
PLAIN = (*HALF, "fp32")
BATCHES = (None, 2, 3)
MB = 2**20

# These two chips share their kernels.
A2_A3 = ("910B", "910C")
ONLY_950DT = Limit("the operator is documented only for 950DT", chips=["950PR"])

IsNz = Annotated[Switch, Field(description="In graph scenes, x2 is in the NZ layout.")]


def world_sizes(least: int, most: int) -> tuple[int, ...]:
    """The powers of two in a range."""
    return tuple(2**power for power in range(11) if least <= 2**power <= most)


def no_fp32(first_input: Callable[[Any], TensorSpec]) -> Limit:
    return Limit("fp32 inputs are not supported", lambda op: first_input(op).format.name != "fp32")


def require(holds: bool, column: str | None, message: str) -> None:
    if not holds:
        raise ColumnError(column, message)


def require_even_shares(rows: int, ranks: int) -> None:
    require(rows % ranks == 0, "input_tensor_shape", f"M={rows} does not divide by {ranks} ranks")


class MC2_OP(Operator, Extras):
    """An operator whose main tensors are listed side by side in three cells."""

    input_tensor_shape: Shapes = Field(
        description="The shape of each input on one rank, such as [[M,K],[K,N],[N]]."
    )
    input_tensor_dtype: Dtypes = Field(description="One dtype per input, such as ['fp16','fp16','fp16'].")
    input_tensor_range: Ranges = Field(
        description="One (low, high) per input. If you write 'nan', 'inf' or '-inf', a few elements get "
        "that value. Even ranks use low, and odd ranks use high."
    )

    def listed(self, index: int, name: str, role: Role, transposed: bool = False, **more: Any) -> TensorSpec:
        """Entry `index` of the three lists. If it is transposed, its cell holds the stored shape."""
        for column in ("input_tensor_shape", "input_tensor_dtype", "input_tensor_range"):
            if index >= (entries := len(getattr(self, column))):
                raise ColumnError(column, f"{name} is entry {index + 1}, but the list has {entries}")
        shape = self.input_tensor_shape[index]
        number_format, value_range = FORMATS[self.input_tensor_dtype[index]], self.input_tensor_range[index]
        logical = swapped(shape) if transposed else shape
        weight = role in (Role.RIGHT, Role.ADDEND)
        return TensorSpec(name, role, logical, number_format, value_range, transposed, weight, **more)


class MatmulOp(MC2_OP):
    """One product of x1 and x2, which are the first two entries of the lists. A bias is the third."""

    linear_in_columns: ClassVar[bool] = True
    """Has no effect, since tracing decides. Operators of the first release may set it."""
    x1_axes: ClassVar[Sequence[int]] = (2,)
    limits: ClassVar[Sequence[Limit]] = (no_fp32(lambda op: op.x1),)

    is_trans_b: Switch = Field(False, description="x2 is stored as [N,K]. Write its shape as [N,K] too.")

    @cached_property
    def x1(self) -> TensorSpec:
        return self.listed(0, "x1", Role.LEFT)

    @cached_property
    def x2(self) -> TensorSpec:
        return self.listed(1, "x2", Role.RIGHT, self.is_trans_b)

    @property
    def bias(self) -> TensorSpec | None:
        return None

    @property
    def output_format(self) -> Format:
        return self.x1.format

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from filter(None, (self.x1, self.x2, self.bias))

    def check(self) -> None:
        self.check_shapes()
        self.check_dtypes()

    def check_shapes(self) -> None:
        x1, x2, bias, column = self.x1.shape, self.x2.shape, self.bias, "input_tensor_shape"
        allowed = " or ".join(map(str, self.x1_axes))
        require(len(x1) in self.x1_axes, column, f"x1 has {len(x1)} axes, expected {allowed}")
        require(len(x2) == 2, column, f"x2 has {len(x2)} axes, expected 2")
        if (k := self.inner_size) != x2[0]:
            hint = f" Is is_trans_b meant to be {int(not self.is_trans_b)}?" if k == x2[1] else ""
            raise ColumnError(column, f"x1 has K={k} but x2 has K={x2[0]}.{hint}")
        if bias:
            require(bias.shape == x2[1:], column, f"the bias is {list(bias.shape)}, expected [{x2[1]}]")

    @property
    def inner_size(self) -> int:
        """The K that x1 brings to the product."""
        return self.x1.shape[-1]

    def check_dtypes(self) -> None:
        x1, x2, column = self.x1.format.name, self.x2.format.name, "input_tensor_dtype"
        require(x1 in PLAIN, column, f"x1 is {x1}, expected {', '.join(PLAIN)}")
        require(x2 == x1, column, f"x1 is {x1} but x2 is {x2}")
        if bias := self.bias:
            require(bias.format.name == x1, column, f"x1 is {x1} but the bias is {bias.format.name}")

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        """Lists x1 and x2 for a point with m, k, n, dtype and transposed."""
        m, k, n = point["m"], point["k"], point["n"]
        return {
            "input_tensor_shape": [[m, k], [n, k] if point["transposed"] else [k, n]],
            "input_tensor_dtype": [point["dtype"]] * 2,
            "input_tensor_range": [(-1, 1)] * 2,
            "is_trans_b": point["transposed"],
        }

    def point(self) -> Point:
        x1 = self.x1
        (*_, m, k), n = x1.shape, self.x2.shape[-1]
        return {"m": m, "k": k, "n": n, "dtype": x1.format.name, "transposed": self.is_trans_b}
