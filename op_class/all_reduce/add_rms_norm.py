"""A matmul and an all-reduce, plain or quantised, then a residual and an RMSNorm."""

from collections.abc import Iterator
from functools import cached_property
from math import log2, prod
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.cases.columns import Dtype, Range, Shape, Switch
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import Argument, OutputFiles, SavedForm
from mc2_harness.op_interface.space import Point, Size
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec
from op_class.all_reduce.base import AllReduceOp
from op_class.all_reduce.plain import MatmulAllReduce
from op_class.all_reduce.quant import QuantMatmulAllReduce
from op_class.all_reduce.weight_quant import WeightQuantMatmulAllReduce
from op_class.common import BATCHES, HALF, MC2_OP, require, world_sizes
from op_class.parts.expert_checks import MAX_AXIS, require_axes
from op_class.parts.model_layers import decoding, row_parallel
from op_class.parts.modes import OFF_ON, unfolded
from op_class.parts.named_tensors import (
    SpareDtype,
    SpareInteger,
    SpareRange,
    SpareShape,
    TensorCells,
    named_cells,
    require_dtype,
)
from op_class.parts.quant_formats import SCALE_FORMS
from op_class.parts.saved_forms import REDUCE, integers, listed_form, tensors

# Each kind of product, with the operator that computes its sum.
_SUMS: dict[str, type[AllReduceOp]] = {
    "plain": MatmulAllReduce,
    "quant": QuantMatmulAllReduce,
    "weight_quant": WeightQuantMatmulAllReduce,
    "weight_groups": WeightQuantMatmulAllReduce,
}
_SCALES = ("dequant_scale", "antiquant_scale", "antiquant_offset")
_GROUP_ROWS = 32
_SMALL = {"m": 33, "k": 257, "n": 129}
_IN_PLACE_ENTRY = "npu_mm_all_reduce_add_rms_norm_"


def _symbol(sum_op: type[AllReduceOp], in_place: bool) -> str:
    return f"aclnn{'Inplace' * in_place}{sum_op.name.removeprefix('aclnn')}AddRmsNorm"


def _add_rms_norm(total: Tensor, residual: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    y = total + residual
    return y * (y.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma


@register("aclnnMatmulAllReduceAddRmsNorm")
class MatmulAllReduceAddRmsNorm(MC2_OP):
    """Sums a plain, int8 or weight-quantised matmul over the ranks, adds a residual, and applies RMSNorm."""

    entry = "npu_mm_all_reduce_add_rms_norm"
    other_entries = (_IN_PLACE_ENTRY,)
    other_names = tuple(_symbol(op, in_place) for op in dict.fromkeys(_SUMS.values()) for in_place in OFF_ON)[
        1:
    ]
    chips: ClassVar = {"910B": world_sizes(1, 8)}
    established_rule = "B-cascade"
    result_stem = "mm_allreduce_ARN"
    fewest_shipped_cases, most_pair_cases = 0, 8
    sizes: ClassVar = {"m": Size(0), "k": Size(), "n": Size(0)}
    limits = (
        Limit("fp32 inputs are not supported", lambda op: op.residual.format.name in HALF),
        Limit("epsilon is above 0 and below 1", lambda op: 0 < op.epsilon < 1),
        Limit(
            f"with an int8 x2, K and N are 1 to {MAX_AXIS}, and x1 has at least one row",
            lambda op: op.kind == "plain" or _fits_quantised_kernels(op.sum),
        ),
        Limit(
            f"antiquant_group_size is a multiple of {_GROUP_ROWS}, and less than K",
            lambda op: op.group_rows in range(0, max(op.sum.inner_size, 1), _GROUP_ROWS),
        ),
    )
    options: ClassVar = {
        "kind": tuple(_SUMS),
        "dtype": HALF,
        "in_place": OFF_ON,
        "transposed": OFF_ON,
        "bias": OFF_ON,
        "offset": OFF_ON,
        "form": SCALE_FORMS,
        "batch": BATCHES[:2],
    }
    examples = (
        Example("one_token", {"m": 1, "k": 1024, "n": 512}),
        # Here epsilon is as large as the mean square.
        Example("large_epsilon", _SMALL | {"k": 2, "in_place": True}, {"epsilon": 0.5}),
        Example("fp32_scale", _SMALL | {"kind": "quant", "in_place": True}, {"dequant_scale_dtype": "fp32"}),
        Example("one_scale", _SMALL | {"kind": "weight_quant", "form": "tensor", "offset": True}),
    )
    models = (
        *decoding(row_parallel(dtype="bf16", transposed=True, in_place=True)),
        *decoding(row_parallel("_w8a8", kind="quant", dtype="bf16", transposed=True))[:2],
        *decoding(row_parallel("_w8", kind="weight_quant", dtype="bf16", transposed=True))[:2],
    )
    illegal = (
        Example("k_differs", _SMALL, {"input_tensor_shape": [[33, 256], [512, 129], [129]]}),
        Example("k_is_0", _SMALL | {"k": 0}),
        Example("residual_has_2_axes", _SMALL, {"residual_shape": [33, 129]}),
        Example("short_gamma", _SMALL | {"in_place": True}, {"gamma_shape": [128]}),
        Example("gamma_dtype_differs", _SMALL, {"gamma_dtype": "bf16"}),
        Example("epsilon_is_1", _SMALL, {"epsilon": 1}),
    )

    residual_shape: Shape = Field(description="[B,S,N], where B*S is the number of rows in x1.")
    residual_dtype: Dtype = Field(
        description="The dtype of the residual and the outputs. It equals x1's dtype, unless x1 is int8."
    )
    residual_range: Range = Field(
        (-1, 1), description="(low, high) of the residual. The residual is added after the sum."
    )
    gamma_shape: Shape = Field(description="The shape of the RMSNorm weight: [N].")
    gamma_dtype: Dtype = Field(description="The same as residual_dtype.")
    gamma_range: Range = Field((-1, 1), description="(low, high) of the RMSNorm weight.")
    epsilon: Annotated[float, Field(ge=0, allow_inf_nan=False)] = Field(
        1e-6, description="RMSNorm adds this value to each row's mean square."
    )
    is_inplace: Switch = Field(False, description="The kernel writes y into the residual.")
    is_trans_b: Switch | None = Field(
        None,
        description="x2 is stored as [N,K]. Write its shape as [N,K] too. Empty: 1 if the first size of x2 "
        "is not K.",
    )
    is_bias: Switch = Field(False, description="Every rank adds its bias (the third input) before the sum.")
    is_dequant_scale: Switch = Field(
        True, description="Pass x2's scale to the operator. It is required if x1 is int8."
    )
    dequant_scale_shape: SpareShape = Field(
        None, description="The shape of x2's scale if x1 is int8: [N], [1,N] or [1]."
    )
    dequant_scale_dtype: SpareDtype = Field(
        None,
        description="For bf16 outputs: bf16. For fp16 outputs: int64, uint64 or fp32. The tool packs an "
        "fp32 scale into int64.",
    )
    dequant_scale_range: SpareRange = Field((-1, 1), description="(low, high) of x2's scale.")
    is_antiquant_scale: Switch = Field(
        True, description="No effect. The antiquant scale is always used if x2 is int8 and x1 is not."
    )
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

    @cached_property
    def kind(self) -> str:
        x1, x2 = self.listed(0, "x1", Role.LEFT), self.listed(1, "x2", Role.RIGHT)
        if x2.format.bits > 8:
            return "plain"
        return "quant" if x1.format.bits <= 8 else "weight_groups" if self.is_group_size else "weight_quant"

    @cached_property
    def sum(self) -> AllReduceOp:
        """The case of MatmulAllReduce that these cells describe."""
        op, (x1, x2, *_) = _SUMS[self.kind], self.input_tensor_shape
        cells = {name: value for name, value in self if name in op.model_fields}
        cells["is_trans_b"] = x1[-1:] != x2[:1] if self.is_trans_b is None else self.is_trans_b
        if cells.get("dequant_scale_dtype") == "fp32":
            cells["dequant_scale_dtype"] = "int64"
        return op.model_construct(**cells)

    @property
    def group_rows(self) -> int:
        return self.sum.group_rows if isinstance(self.sum, WeightQuantMatmulAllReduce) else 0

    @property
    def residual(self) -> TensorSpec:
        return TensorCells.of(self, "residual").spec(Role.ADDEND, in_place=self.is_inplace)

    @property
    def gamma(self) -> TensorSpec:
        # Otherwise it would be drawn as the scale of an int8 x1.
        return TensorCells.of(self, "gamma").spec(Role.SCALE, weight=True, applies_to="y")

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from (*self.sum.inputs(rank), self.residual, self.gamma)

    def check(self) -> None:
        if self.kind != "plain":
            require_dtype(self.sum.x2, ["int8"], "input_tensor_dtype", " or x1's dtype")
        self.sum.check()
        rows, n = prod(self.sum.x1.shape[:-1]), self.sum.x2.shape[1]
        require_axes(self.residual, "B,S,N", "residual_shape")
        *tokens, columns = self.residual_shape
        message = f"the residual is {list(self.residual_shape)}, expected [B,S,{n}] with B*S={rows}"
        require((prod(tokens), columns) == (rows, n), "residual_shape", message)
        TensorCells.of(self, "gamma").require_shape([n])
        hint = (
            f" with a dequant_scale of {self.dequant_scale_dtype}" if self.kind == "quant" else ", x1's dtype"
        )
        for spec in (self.residual, self.gamma):
            require_dtype(spec, [self.sum.output_format.name], hint=hint)

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        total = ops.all_reduce(self.sum.product(x, ops)).map(lambda rows: rows.reshape(self.residual_shape))
        y = ops.add(total, x.residual)
        outputs = {"y": y, "norm": ops.apply(_add_rms_norm, total, x.residual, x.gamma, self.epsilon)}
        return outputs | ({"new_residual": y} if self.is_inplace else {})

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        kernel = getattr(kernels, self.chosen_entry() or self.entry)
        keywords = self.sum.keywords(x) | {"epsilon": self.epsilon}
        y, norm = kernel(x.x1, x.x2, x.residual, x.gamma, group.hcom, **keywords)
        return {"y": y, "norm": norm} | ({"new_residual": x.residual} if self.is_inplace else {})

    def sharpen_probe(self, inputs: HostInputs, rank: int, is_gentle: bool) -> None:
        """Rows of y whose mean square is near epsilon, of zeros, and with squares that overflow fp16."""
        if not is_gentle:
            return
        small = 2.0 ** round(log2(min(max(self.epsilon, 2.0**-28), 1)) / 2)
        x1, residual = inputs["x1"].flatten(0, -2), inputs["residual"].flatten(0, 1)
        for row, size in zip(range(len(x1)), (small, 0, 512), strict=False):
            x1[row], residual[row] = 0, size
        if self.is_bias:
            inputs["bias"].zero_()

    def chosen_entry(self) -> str | None:
        return _IN_PLACE_ENTRY if self.is_inplace else None

    def symbol(self, chip: str | None) -> str:
        return _symbol(type(self.sum), self.is_inplace)

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        kind, dtype, op = point["kind"], point["dtype"], _SUMS[point["kind"]]
        by_kind: dict[str, dict[str, object]] = {
            "plain": {},
            "quant": {"dtype": "int8", "scale": "bf16" if dtype == "bf16" else "int64"},
            "weight_quant": {"dtype2": "int8"},
            "weight_groups": {"dtype2": "int8", "group": _GROUP_ROWS},
        }
        choices = op.completed(unfolded({**point, **by_kind[kind], "x3": False, "nz": False}))
        return {name: cell for name, cell in op.cells_for(choices).items() if name in cls.model_fields} | {
            **named_cells("residual", [point["batch"] or 1, point["m"], point["n"]], dtype, (-1, 1)),
            **named_cells("gamma", [point["n"]], dtype, (0.5, 1.5)),
            "is_inplace": point["in_place"],
        }

    def point(self) -> Point:
        choices = {"offset": False, "form": None} | self.sum.choices()
        choices |= {"kind": self.kind, "dtype": self.residual_dtype, "in_place": self.is_inplace}
        choices["form"] = choices["form"] or SCALE_FORMS[0]
        return {name: choices[name] for name in (*self.sizes, *self.options)}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        arguments = [
            *tensors("x1", "x2", "bias", *(name for name in _SCALES if name in self.sum.c_tensors)),
            *tensors("residual", "gamma"),
            Argument("double", self.epsilon),
            *REDUCE,
            *(integers(self.group_rows) if isinstance(self.sum, WeightQuantMatmulAllReduce) else ()),
            *(tensors("norm") if self.is_inplace else tensors("y", "norm")),
        ]
        return listed_form(
            self,
            {"family": "all_reduce_add_rms_norm", "epsilon": self.epsilon},
            arguments,
            symbol=self.symbol(chip),
            in_place=dict.fromkeys(("y", "new_residual") if self.is_inplace else (), "residual"),
            files={"norm": OutputFiles.called("output")},
        )


def _fits_quantised_kernels(op: AllReduceOp) -> bool:
    return all(0 < size <= MAX_AXIS for size in op.x2.shape) and all(op.x1.shape)
