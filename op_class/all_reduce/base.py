"""What the MatmulAllReduce family shares: one entry, a bias, an x3, and a batch axis."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness.cases.columns import Switch
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import Argument, SavedForm
from mc2_harness.op_interface.space import Point
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.all_reduce.columns import (
    row_axes,
)
from op_class.common import MatmulOp, world_sizes
from op_class.parts.modes import folded, unfolded
from op_class.parts.named_tensors import (
    TensorCells,
    require_dtype,
)
from op_class.parts.quant_formats import BYTE_FLOATS
from op_class.parts.saved_forms import (
    OUTPUT,
    REDUCE,
    integers,
    listed_form,
    tensors,
)


class AllReduceOp(MatmulOp):
    """Sums a product, a bias and an x3 over the ranks."""

    entry = "npu_mm_all_reduce_base"
    chips: ClassVar = {"910B": world_sizes(1, 8), "910D": world_sizes(1, 64)}
    limits: ClassVar[Sequence[Limit]] = (
        *MatmulOp.limits,
        Limit(
            "no NZ layout is documented for 4-bit weights",
            lambda op: not op.x2.nz or op.x2.format.bits != 4,
            in_graphs=True,
        ),
        Limit(
            "no NZ layout is documented for 8-bit floats",
            lambda op: not op.x2.nz or op.x2.format.name not in BYTE_FLOATS,
            in_graphs=True,
            late=True,
        ),
    )
    x1_axes = (2, 3)
    c_tensors: ClassVar[tuple[str, ...]] = ()
    """The tensors that its C symbol takes after the bias."""

    is_bias: Switch = Field(False, description="Every rank adds its bias (the third input) before the sum.")

    @cached_property
    def bias(self) -> TensorSpec | None:
        return self.listed(2, "bias", Role.ADDEND) if self.is_bias else None

    @property
    def x3_cells(self) -> TensorCells | None:
        """None if the case has no x3."""
        return None

    @property
    def x3(self) -> TensorSpec | None:
        return self.x3_cells.spec(Role.ADDEND) if self.x3_cells else None

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from filter(None, (*super().inputs(rank), self.x3))

    def check(self) -> None:
        super().check()
        if self.x3_cells and self.x3:
            self.x3_cells.require_shape((*self.x1.shape[:-1], self.x2.shape[1]), hint=", the output's shape")
            require_dtype(self.x3, [self.output_format.name], hint=", the output's dtype")

    def symbol(self, chip: str | None) -> str:
        return "aclnnMatmulAllReduceV2" if self.x3 else "aclnnMatmulAllReduce"

    def product(self, x: Inputs[Value], ops: SmallOps) -> Value:
        """With the bias."""
        return ops.add(ops.matmul(x.x1, x.x2), x.get("bias"))

    def term(self, x: Inputs[Value], ops: SmallOps) -> Value:
        return ops.add(self.product(x, ops), x.get("x3"))

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        return {"output": ops.all_reduce(self.term(x, ops))}

    def keywords(self, x: Inputs[Tensor]) -> dict[str, object]:
        return {**x.given("bias", "x3")}

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        return {"output": kernels.npu_mm_all_reduce_base(x.x1, x.x2, group.hcom, **self.keywords(x))}

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        return cls.cells_for(cls.completed(unfolded(point)))

    @classmethod
    def completed(cls, choices: dict[str, Any]) -> dict[str, Any]:
        """With the sizes and dtypes that the other choices demand."""
        return choices

    @classmethod
    def cells_for(cls, choices: dict[str, Any]) -> dict[str, object]:
        k, n = choices["k"], choices["n"]
        return {
            "input_tensor_shape": [[*row_axes(choices), k], [n, k] if choices["transposed"] else [k, n], [n]],
            "input_tensor_dtype": [choices["dtype"]] * 3,
            "input_tensor_range": [(-1, 1)] * 3,
            "is_trans_b": bool(choices["transposed"]),
            "is_bias": bool(choices["bias"]),
        }

    def point(self) -> Point:
        return folded(type(self), self.choices())

    def choices(self) -> dict[str, Any]:
        batch = self.x1.shape[0] if len(self.x1.shape) == 3 else None
        switches = {"bias": self.is_bias, "nz": self.x2.nz, "x3": bool(self.x3)}
        return {**super().point(), "batch": batch, **switches}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        return listed_form(self, {"family": "all_reduce"}, self.c_arguments())

    def c_arguments(self, *last_integers: int) -> list[Argument]:
        return [*tensors("x1", "x2", "bias", *self.c_tensors), *REDUCE, *integers(*last_integers), OUTPUT]
