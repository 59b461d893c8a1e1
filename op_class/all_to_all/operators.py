"""A matmul beside an even all-to-all, in half precision."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field, model_validator
from torch import Tensor

from mc2_harness import ColumnError, Example, register
from mc2_harness.cases import values
from mc2_harness.cases.cells import CellError
from mc2_harness.cases.columns import Dtype, Switch
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import Argument, SavedForm
from mc2_harness.op_interface.space import Point, Size
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.common import A2_A3, HALF, MatmulOp, require, world_sizes
from op_class.parts.expert_checks import (
    MAX_AXIS,
    bias_dtype,
    bias_limit,
    require_bias_dtype,
    require_one_dtype,
)
from op_class.parts.model_layers import COLUMN_PARALLEL, DECODE_TOKENS, PREFILL_TOKENS, RANKS, ROW_PARALLEL
from op_class.parts.saved_forms import (
    NULL,
    OUTPUT,
    integers,
    listed_form,
    tensors,
)

_SMALL = {"m": 48, "k": 65, "n": 144}
_MODEL = {"ranks": RANKS, "dtype": "bf16", "transposed": True}
# The established tool's names for two columns.
_ALIASES = {"x2_transpose": "is_trans_b", "alltoall_out_flag": "all2all_out_flag"}
_STAGES = {"decode": DECODE_TOKENS, "prefill": PREFILL_TOKENS}


class _EvenExchange(MatmulOp):
    """Sequence parallelism: an exchange turns a share of the tokens into a share of the heads, or back."""

    chips: ClassVar = {"910B": world_sizes(2, 8), "910C": world_sizes(2, 16), "910D": world_sizes(2, 16)}
    limits: ClassVar[Sequence[Limit]] = (
        *MatmulOp.limits,
        Limit(f"x2 has a K of at most {MAX_AXIS}", lambda op: op.x2.shape[0] <= MAX_AXIS, late=True),
        Limit("x2 is not transposed", lambda op: not op.is_trans_b, A2_A3, late=True),
        bias_limit(lambda op: (op.x1, op.bias), chips=A2_A3),
        Limit("x1 is not transposed", lambda op: not op.x1_transpose),
    )
    options: ClassVar[Mapping[str, Sequence[object]]] = {
        "dtype": HALF,
        "transposed": (False, True),
        "bias": (False, True),
    }
    examples: ClassVar[Sequence[Example]] = (
        Example("inf_nan", _SMALL, {"input_tensor_range": [("inf", "nan"), (-1, 1), (-1, 1)]}),
        Example("positive", _SMALL | {"bias": True}, {"input_tensor_range": [(0, 1), (0, 1), (0, 10)]}),
        Example("bf16_bias", _SMALL | {"dtype": "bf16", "bias": True}),
    )
    illegal: ClassVar[tuple[Example, ...]] = (
        Example("k_differs", _SMALL, {"input_tensor_shape": [[32, 64], [100, 128], [128]]}),
        Example("x1_has_3_axes", _SMALL, {"input_tensor_shape": [[2, 32, 64], [64, 128], [128]]}),
        Example("dtypes_differ", _SMALL, {"input_tensor_dtype": ["fp16", "bf16", "fp16"]}),
        Example("empty_x2", _SMALL | {"n": 0}),
    )

    is_bias: Switch = Field(
        False, description="Add the bias (the third input) to x1 @ x2. The bias has x1's dtype or fp32."
    )
    x1_transpose: Switch = Field(False, description="x1 is stored as [K,M]. Write its shape as [K,M] too.")
    x2_transpose: Switch | None = Field(None, description="Another name for is_trans_b.")
    output_dtype: Dtype | None = Field(None, description="If given, it must equal x1's dtype.")

    @model_validator(mode="before")
    @classmethod
    def _follow_aliases(cls, cells: dict[str, Any]) -> dict[str, Any]:
        for alias, column in _ALIASES.items():
            if cells.get(alias) is not None:
                switches = [_switch(cells, name) for name in (alias, column) if name in cells]
                require(len(set(switches)) == 1, alias, f"it is another name for {column}, but they differ")
                cells = cells | {column: switches[0]}
        return cells

    @cached_property
    def x1(self) -> TensorSpec:
        return self.listed(0, "x1", Role.LEFT, self.x1_transpose)

    @property
    def bias(self) -> TensorSpec | None:
        return self.listed(2, "bias", Role.ADDEND) if self.is_bias else None

    def check_dtypes(self) -> None:
        require_one_dtype(self.x1, self.x2)
        if self.bias:
            require_bias_dtype(self.x1, self.bias)
        message = f"found {self.output_dtype}, but the output has x1's dtype, {self.x1.format.name}"
        require(self.output_dtype in (None, self.x1.format.name), "output_dtype", message)

    @classmethod
    def x2_rows(cls, point: Point) -> int:
        return int(point["k"])

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        rows, n, dtype = cls.x2_rows(point), point["n"], point["dtype"]
        return super().cells(point) | {
            "input_tensor_shape": [
                [point["m"], point["k"]],
                [n, rows] if point["transposed"] else [rows, n],
                [n],
            ],
            "input_tensor_dtype": [dtype, dtype, bias_dtype(dtype)],
            "input_tensor_range": [(-1, 1)] * 3,
            "is_bias": point["bias"],
        }

    def point(self) -> Point:
        return {**super().point(), "bias": self.is_bias}

    @property
    def c_arguments(self) -> list[Argument]:
        """Up to the outputs. The axes are left to their default."""
        operands = [Argument("stored", "x1"), *tensors("x2", "bias")]
        return [*operands, NULL, Argument("group", "world"), *integers(self.x1_transpose, False)]


@register("aclnnMatmulAlltoAll")
class MatmulAlltoAll(_EvenExchange):
    """Each rank computes x1 @ x2 + bias.

    Rank r gets column block r of each result, and joins them along M.
    """

    entry = "npu_matmul_all_to_all"
    sizes: ClassVar = {"m": Size(), "k": Size(), "n": Size(divides_by_ranks=True)}
    limits = (
        *_EvenExchange.limits,
        Limit("N is at most 368640", lambda op: op.x2.shape[1] <= 368640, ["910B"], late=True),
    )
    models = tuple(
        Example(f"{layer}_{stage}", _MODEL | {"m": tokens // RANKS, "k": k, "n": n * RANKS})
        for layer, (k, n) in COLUMN_PARALLEL.items()
        if not layer.endswith("mlp")
        for stage, tokens in _STAGES.items()
    )
    illegal = (
        *_EvenExchange.illegal,
        Example("n_does_not_divide", _SMALL | {"n": 129}),
        Example(
            "transposed", _SMALL, {"is_trans_b": True, "input_tensor_shape": [[48, 65], [144, 65], [144]]}
        ),
    )

    def check_shapes(self) -> None:
        super().check_shapes()
        n = self.x2.shape[1]
        require(n % self.ranks == 0, "input_tensor_shape", f"N={n} does not divide by {self.ranks} ranks")

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        def product(x2: Value, bias: Value | None) -> Value:
            return ops.add(ops.matmul(x.x1, x2), bias)

        blocks = ops.all_to_all(ops.in_column_blocks(self.ranks, product, x.x2, x.get("bias")))
        return {"output": blocks.map(lambda by_source: by_source.flatten(0, 1))}

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        y = kernels.npu_matmul_all_to_all(x.x1, x.x2, group.hcom, group.size, **x.given("bias"))
        return {"output": y}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        return listed_form(self, {"family": "matmul_all_to_all"}, [*self.c_arguments, OUTPUT])


@register("aclnnAlltoAllMatmul")
class AlltoAllMatmul(_EvenExchange):
    """Rank r gets row block r of each rank's x1 [M,K], joins them along K, and multiplies by x2 [W*K,N]."""

    entry = "npu_all_to_all_matmul"
    sizes: ClassVar = {"m": Size(divides_by_ranks=True), "k": Size(), "n": Size()}
    limits = (
        *_EvenExchange.limits,
        Limit("x2 has a K of at most 35000", lambda op: op.x2.shape[0] <= 35000, ["910B"], late=True),
    )
    options: ClassVar[Mapping[str, Sequence[object]]] = {
        **_EvenExchange.options,
        "exchanged_out": (True, False),
    }
    models = tuple(
        Example(f"{layer}_{stage}", _MODEL | {"m": tokens, "k": k, "n": n})
        for layer, (k, n) in ROW_PARALLEL.items()
        if not layer.endswith("mlp")
        for stage, tokens in _STAGES.items()
    )
    illegal = (
        *_EvenExchange.illegal,
        Example("m_does_not_divide", _SMALL | {"m": 33}),
        Example(
            "transposed", _SMALL, {"is_trans_b": True, "input_tensor_shape": [[48, 65], [144, 130], [144]]}
        ),
    )

    all2all_out_flag: Switch = Field(True, description="Also return and check x1 after the all-to-all.")
    alltoall_out_flag: Switch | None = Field(None, description="Another name for all2all_out_flag.")

    @property
    def inner_size(self) -> int:
        return self.ranks * self.x1.shape[-1]

    def check_shapes(self) -> None:
        x1, x2, ranks, column = self.x1.shape, self.x2.shape, self.ranks, "input_tensor_shape"
        if len(x1) == len(x2) == 2:
            message = (
                f"{ranks} ranks join their x1 of K={x1[1]}, so x2 needs K={self.inner_size}, not {x2[0]}"
            )
            require(self.inner_size in x2, column, message)
        super().check_shapes()
        require(x1[0] % ranks == 0, column, f"M={x1[0]} does not divide by {ranks} ranks")

    def exchanged(self, rows: Value, ops: SmallOps) -> Value:
        """This rank's block of every rank's rows, side by side."""
        by_source = ops.all_to_all(
            rows.map(lambda own: own.unflatten(0, (self.ranks, len(own) // self.ranks)))
        )
        return by_source.map(lambda blocks: blocks.transpose(0, 1).flatten(1, 2))

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        joined = self.exchanged(x.x1, ops)
        output = ops.add(ops.matmul(joined, x.x2), x.get("bias"))
        return {"output": output} | ({"all_to_all_out": joined} if self.all2all_out_flag else {})

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        keywords = {**x.given("bias"), **({} if self.all2all_out_flag else {"all2all_out_flag": False})}
        y, joined = kernels.npu_all_to_all_matmul(x.x1, x.x2, group.hcom, group.size, **keywords)
        return {"output": y} | ({"all_to_all_out": joined} if self.all2all_out_flag else {})

    @classmethod
    def x2_rows(cls, point: Point) -> int:
        return int(point["k"] * point["ranks"])

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        return super().cells(point) | {"all2all_out_flag": point["exchanged_out"]}

    def point(self) -> Point:
        return {**super().point(), "exchanged_out": self.all2all_out_flag}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        arguments = [*self.c_arguments, *tensors("output", "all_to_all_out")]
        return listed_form(self, {"family": "all_to_all_matmul"}, arguments)


def _switch(cells: dict[str, Any], column: str) -> bool:
    try:
        return values.switch(cells[column])
    except CellError as error:
        raise ColumnError(column, str(error)) from None
