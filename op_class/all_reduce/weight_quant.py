"""Matmul with a quantised weight, then all-reduce."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import ceil
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.cases.columns import OneOf, Switch, Word
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Size
from mc2_harness.tensors.formats import INT4, INT8
from mc2_harness.tensors.specs import Role, TensorSpec, swapped
from op_class.all_reduce.base import AllReduceOp
from op_class.all_reduce.columns import (
    IsX3,
    X3Dtype,
    X3Range,
    X3Shape,
    x3_cells_for,
)
from op_class.common import BATCHES, HALF, IsNz, require
from op_class.parts.model_layers import decoding, row_parallel
from op_class.parts.modes import OFF_ON, Mode, rounded_up
from op_class.parts.named_tensors import (
    SpareDtype,
    SpareInteger,
    SpareRange,
    SpareShape,
    TensorCells,
    dtype_codes,
    named_cells,
    require_dtype,
)
from op_class.parts.quant_formats import (
    E4M3,
    column_scale_shapes,
    form_of,
    operand_range,
    require_whole_bytes,
)
from op_class.parts.saved_forms import (
    listed_form,
)

_FLOAT_WEIGHTS = ("fp8_e4m3fn", "hif8")
_GROUP_MULTIPLE = 32
_SMALL = {"m": 33, "k": 288, "n": 160}
_MODES = (
    Mode.of(dtype2="int8", form="channel"),
    Mode.of(dtype2="int8", form="row", offset=True),
    Mode.of(dtype2="int8", form="tensor", transposed=True),
    Mode.of(dtype2="int8", form="channel", offset=True, transposed=True),
    Mode.of(dtype2="int8", form="row"),
    Mode.of(dtype2="int8", form="tensor", offset=True),
    Mode.of(dtype2="int8", group=32, offset=True),
    Mode.of(dtype2="int8", group=64),
    Mode.of(dtype2="int8", group=128, offset=True, transposed=True),
    Mode.of(dtype2="int8", group=96, transposed=True),
    Mode.of(dtype2="int4", form="channel", transposed=True),
    Mode.of(dtype2="int4", form="row", offset=True, transposed=True),
    Mode.of(dtype2="int4", form="tensor", transposed=True),
    Mode.of(dtype2="int4", group=32, transposed=True),
    Mode.of(dtype2="int4", group=128, offset=True, transposed=True),
    Mode.of(dtype2=E4M3, form="channel"),
    Mode.of(dtype2="hif8", form="row"),
    Mode.of(dtype2=E4M3, form="channel", transposed=True),
    Mode.of(dtype2="hif8", form="row", transposed=True),
)
_GROUPED = Mode.of(dtype2="int8", group=32, offset=True)
_W8 = Mode.of(dtype2="int8", form="channel", transposed=True)
_W4 = Mode.of(dtype2="int4", group=128, offset=True, transposed=True)


def _alignment(weight: str) -> int:
    return 64 if weight == "int4" else 32


def _is_aligned(op: "WeightQuantMatmulAllReduce") -> bool:
    return not any(size % _alignment(op.x2.format.name) for size in op.x2.shape)


@register("aclnnWeightQuantMatmulAllReduce")
class WeightQuantMatmulAllReduce(AllReduceOp):
    """Sums x1 @ ((x2 + offset) * scale) + bias + x3 over the ranks."""

    c_tensors = ("antiquant_scale", "antiquant_offset", "x3")
    sizes: ClassVar = {"m": Size(), "k": Size(0, 65535), "n": Size(1, 65535)}
    limits = (
        *AllReduceOp.limits,
        Limit(
            f"antiquant_group_size is a multiple of {_GROUP_MULTIPLE}, and less than K",
            lambda op: not op.group_rows or op.group_rows in range(0, op.x2.shape[0], _GROUP_MULTIPLE),
        ),
        Limit(
            "a float x2 needs one scale for each column",
            lambda op: op.per_channel or not op.x2.format.is_float,
        ),
        Limit(
            "torch_npu takes an int4 x2 only with is_trans_b",
            lambda op: op.x2.format is not INT4 or op.is_trans_b,
        ),
        Limit(
            "an NZ weight needs one scale for each column",
            lambda op: op.per_channel or not op.is_nz,
            in_graphs=True,
            late=True,
        ),
        # Only a direct C call reaches int4 there.
        Limit("torch_npu takes only an int8 x2", lambda op: op.x2.format is INT8, ["910B"]),
        Limit(
            "with groups, K and N are multiples of 32, or of 64 for int4",
            lambda op: not op.group_rows or _is_aligned(op),
            ["910D"],
        ),
    )
    options: ClassVar = {
        "mode": _MODES,
        "dtype": HALF,
        **dict.fromkeys(("bias", "x3", "nz"), OFF_ON),
        "batch": BATCHES,
    }
    examples = (
        Example("one_token", {"m": 1, "k": 1024, "n": 512}),
        Example("short_last_group", {"mode": _GROUPED, "m": 33, "k": 257, "n": 129}),
        Example("positive", _SMALL | {"mode": _GROUPED}, {"input_tensor_range": [(0, 1), (0, 128), (0, 1)]}),
        Example("nan", _SMALL, {"input_tensor_range": [("nan", "nan"), (-128, 128), (-1, 1)]}),
    )
    models = (*row_parallel(mode=_W8, dtype="bf16"), *decoding(row_parallel("_w4", mode=_W4, dtype="bf16")))
    illegal = (
        Example("k_differs", _SMALL, {"input_tensor_shape": [[33, 256], [512, 160], [160]]}),
        Example("k_above_65535", {"m": 1, "k": 65536, "n": 32}),
        Example("short_scale", _SMALL, {"antiquant_scale_shape": [64]}),
        Example("scale_dtype_differs", _SMALL, {"antiquant_scale_dtype": "bf16"}),
        Example("offset_unlike_scale", _SMALL | {"mode": _GROUPED}, {"antiquant_offset_shape": [160]}),
        Example("group_of_48", _SMALL | {"mode": Mode.of(dtype2="int8", group=48)}),
    )

    is_x3: IsX3 = False
    x3_shape: X3Shape = None
    x3_dtype: X3Dtype = None
    x3_range: X3Range = (-1, 1)
    is_nz: IsNz = False
    quant_mode: Annotated[Word, OneOf("a16w8", "a16w4")] = Field(
        "a16w8", description="With a16w4, x2 is int4, and its entry in input_tensor_dtype is ignored."
    )
    is_antiquant_scale: Switch = Field(True, description="No effect. The antiquant scale is always used.")
    antiquant_scale_shape: SpareShape = Field(
        None,
        description="[N], [1,N] or [1]. With groups of g rows: [ceil(K/g),N]. If x2 is transposed, swap the "
        "two axes.",
    )
    antiquant_scale_dtype: SpareDtype = Field(None, description="The same as x1's dtype.")
    antiquant_scale_range: SpareRange = Field((-1, 1), description="(low, high) of the antiquant scale.")
    is_antiquant_offset: Switch = Field(False, description="Add an offset to x2 before scaling.")
    antiquant_offset_shape: SpareShape = Field(None, description="The same as antiquant_scale_shape.")
    antiquant_offset_dtype: SpareDtype = Field(None, description="The same as x1's dtype.")
    antiquant_offset_range: SpareRange = Field((-1, 1), description="(low, high) of the offset.")
    is_group_size: Switch = Field(False, description="Each group of rows of x2 has its own scales.")
    antiquant_group_size: SpareInteger = Field(
        None, description="The number of rows in a group (g). It is a multiple of 32."
    )

    @property
    def x3_cells(self) -> TensorCells | None:
        return TensorCells.of(self, "x3") if self.is_x3 else None

    @cached_property
    def x2(self) -> TensorSpec:
        listed = self.listed(1, "x2", Role.RIGHT, self.is_trans_b, nz=self.is_nz)
        return replace(listed, format=INT4) if self.quant_mode == "a16w4" else listed

    @property
    def group_rows(self) -> int:
        """0 without groups."""
        rows = self.antiquant_group_size if self.is_group_size else 0
        require(rows is not None, "antiquant_group_size", "is_group_size is on: expected a number of rows")
        return rows or 0

    @property
    def factors(self) -> list[TensorSpec]:
        """The scale, and the offset if there is one."""
        roles = {"antiquant_scale": Role.SCALE, "antiquant_offset": Role.OFFSET}
        return [
            TensorCells.of(self, name).spec(
                role, self.is_trans_b, weight=True, applies_to="x2", block=(self.group_rows, 1)
            )
            for name, role in list(roles.items())[: 1 + self.is_antiquant_offset]
        ]

    @property
    def per_channel(self) -> bool:
        return not self.group_rows and self.factors[0].shape[-1] == self.x2.shape[1]

    @classmethod
    def first_declarations(cls) -> dict[str, Any]:
        always_aligned = Limit("K and N are aligned", _is_aligned, ["910D"])
        return {"limits": (*super().first_declarations()["limits"], always_aligned)}

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from (*super().inputs(rank), *self.factors)

    def check_dtypes(self) -> None:
        column = "input_tensor_dtype"
        require_dtype(self.x1, HALF, column)
        require_dtype(self.x2, ("int8", "int4", *_FLOAT_WEIGHTS), column)
        require_whole_bytes(self.x2)
        if self.bias:
            require_dtype(self.bias, [self.x1.format.name], column, ", x1's dtype")
        for factor in self.factors:
            require_dtype(factor, [self.x1.format.name], hint=", x1's dtype")
        takes_offset = not self.x2.format.is_float or not self.is_antiquant_offset
        require(takes_offset, "is_antiquant_offset", f"an x2 of {self.x2.format.name} takes no offset")

    def check_shapes(self) -> None:
        super().check_shapes()
        (k, n), rows = self.x2.shape, self.group_rows
        require(rows >= 0, "antiquant_group_size", f"found {rows}, expected a number of rows")
        shapes = [(ceil(k / rows), n)] if rows else [*column_scale_shapes(n).values(), (1, 1)]
        hint = f" for groups of {rows}" if rows else " without is_group_size"
        if self.is_trans_b:
            shapes, hint = [swapped(shape) for shape in shapes], f"{hint}, as is_trans_b swaps its axes too"
        scale, *offsets = self.factors
        TensorCells.of(self, scale.name).require_shape(*shapes, hint=hint)
        for offset in offsets:
            TensorCells.of(self, offset.name).require_shape(scale.stored_shape, hint=", the scale's shape")

    def symbol(self, chip: str | None) -> str:
        return self.name

    def product(self, x: Inputs[Value], ops: SmallOps) -> Value:
        product = ops.weight_quant_matmul(x.x1, x.x2, x.antiquant_scale, x.get("antiquant_offset"))
        return ops.add(product, x.get("bias"))

    def keywords(self, x: Inputs[Tensor]) -> dict[str, object]:
        keywords = (
            super().keywords(x) | x.given("antiquant_scale", "antiquant_offset") | dtype_codes(x2=self.x2)
        )
        return keywords | ({"antiquant_group_size": self.group_rows} if self.group_rows else {})

    @classmethod
    def completed(cls, choices: dict[str, Any]) -> dict[str, Any]:
        multiple = 1 if choices["dtype2"] == "int8" else _alignment(choices["dtype2"])
        k = max(choices["k"], (choices["group"] or 0) + 1)
        return choices | {"k": rounded_up(k, multiple), "n": rounded_up(choices["n"], multiple)}

    @classmethod
    def cells_for(cls, choices: dict[str, Any]) -> dict[str, object]:
        dtype, weight, rows = choices["dtype"], choices["dtype2"], choices["group"] or 0
        k, n = choices["k"], choices["n"]
        shape = (ceil(k / rows), n) if rows else column_scale_shapes(n)[choices["form"]]
        shape = swapped(shape) if choices["transposed"] else shape
        return super().cells_for(choices) | {
            **x3_cells_for(choices),
            "is_nz": bool(choices["nz"]),
            "input_tensor_dtype": [dtype, weight, dtype],
            "input_tensor_range": [(-1, 1), operand_range(weight), (-1, 1)],
            "quant_mode": "a16w4" if weight == "int4" else "a16w8",
            "is_antiquant_scale": True,
            **named_cells(
                "antiquant_scale", shape, dtype, (0.002, 0.02) if weight == "int8" else (0.05, 0.2)
            ),
            "is_antiquant_offset": bool(choices["offset"]),
            **named_cells("antiquant_offset", shape, dtype, (-8, 8)),
            "is_group_size": bool(rows),
            "antiquant_group_size": rows,
        }

    def choices(self) -> dict[str, Any]:
        form = None if self.group_rows else form_of(self.factors[0].shape, self.x2.shape[1])
        weight = {"dtype2": self.x2.format.name, "group": self.group_rows, "offset": self.is_antiquant_offset}
        return super().choices() | weight | {"form": form}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        copies = {"x1_golden.bin": "x1", "bias_fp32.bin": "bias"}
        return listed_form(self, {"family": "all_reduce"}, self.c_arguments(self.group_rows), copies=copies)
