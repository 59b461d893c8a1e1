"""Sums of dequantised tensors over the ranks, with no matmul."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, product
from math import ceil, prod
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness import Example, Operator, register
from mc2_harness.cases.columns import Dtype, OneOf, Range, Shape, Word
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.extras import Extras
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Point, Size
from mc2_harness.tensors.formats import E8M0, FORMATS, FP32, MX_BLOCK
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.common import BATCHES, ONLY_950DT, PLAIN, require, require_even_shares, world_sizes
from op_class.parts.modes import Mode, folded, unfolded
from op_class.parts.named_tensors import (
    SpareDtype,
    SpareRange,
    SpareShape,
    TensorCells,
    dtype_codes,
    named_cells,
    require_dtype,
)
from op_class.parts.quant_formats import (
    BYTE_FLOATS,
    FP8,
    operand_range,
)

_GROUP = 128
_ELEMENTS = ("int8", *BYTE_FLOATS)
# torch's ScalarType numbers. The default is bf16.
_OUTPUT_CODES = {"fp16": 5, "fp32": 6}
_MODES = (*(Mode.of(dtype=dtype) for dtype in _ELEMENTS), *(Mode.of(dtype=dtype, mx=True) for dtype in FP8))
_SMALL = {"m": 16, "h": 1152}
_NO_C_CALL = "its C signature differs between CANN releases"
_OutputDtype = Annotated[Dtype, OneOf(*PLAIN)]


def _decoding(tokens: int, hidden_sizes: dict[str, int]) -> tuple[Example, ...]:
    """The shapes, formats and ranges that have run on 4 ranks of 950DT."""
    cases = product(hidden_sizes.items(), (None, 1), _MODES)
    ranges = cycle(((-10, 10), (-5, 5), (-10, 0), (0, 10), (-3, 3)))
    return tuple(
        Example(
            f"{model}_{mode}{'_batched' if batch else ''}",
            {
                "ranks": 4,
                "m": tokens,
                "h": h,
                "batch": batch,
                "mode": mode,
                "out": PLAIN[(number + number // 6) % 3],
            },
            {"input_tensor_range": next(ranges)},
        )
        for number, ((model, h), batch, mode) in enumerate(cases)
    )


def _scales_shape(shape: tuple[int, ...], is_mx: bool) -> tuple[int, ...]:
    *leading, hidden = shape
    return (*leading, ceil(hidden / (2 * MX_BLOCK)), 2) if is_mx else (*leading, ceil(hidden / _GROUP))


class QuantReduceOp(Operator, Extras):
    chips: ClassVar = {"910D": world_sizes(2, 8)}
    own_communicator = True
    limits: ClassVar[Sequence[Limit]] = (
        ONLY_950DT,
        Limit(
            "the entry always uses the default process group, so it cannot run in subgroups",
            lambda op: op.subgroups == 1,
            ["910D"],
            refuses=False,
        ),
    )
    established_rule = "B-reference"
    performance_layout = "no_matmul"
    options: ClassVar = {"mode": _MODES, "out": PLAIN, "batch": BATCHES}
    examples = (
        Example("positive", _SMALL, {"input_tensor_range": (0, 10)}),
        Example("nan", _SMALL | {"mode": _MODES[1]}, {"input_tensor_range": ("nan", "nan")}),
        Example("overflow", _SMALL, {"scales_range": (100, 400)}),
    )
    illegal: ClassVar[tuple[Example, ...]] = (
        Example("h_below_1024", _SMALL | {"h": 512}),
        Example("h_not_a_multiple_of_128", _SMALL | {"h": 1088}),
        Example("short_scales", _SMALL, {"scales_shape": [16, 8]}),
        Example("fp16_scales", _SMALL, {"scales_dtype": "fp16"}),
        Example("max", _SMALL, {"reduce_op": "max"}),
        Example("rows_do_not_divide", _SMALL | {"m": 33}),
    )

    input_tensor_shape: Shape = Field(description="The shape of x on one rank: [BS,H] or [B,S,H].")
    input_tensor_dtype: Dtype = Field(description="int8, hif8, fp8_e4m3fn or fp8_e5m2.")
    input_tensor_range: Range = Field(description="(low, high) of x.")
    scales_shape: SpareShape = Field(description="[...,H/128] for fp32 scales, or [...,H/64,2] for MX.")
    scales_dtype: SpareDtype = Field(description="fp32, or fp8_e8m0 for MX.")
    scales_range: SpareRange = Field(
        (-1, 1), description="(low, high) of the scale. With MX, the tool computes the scale from the data."
    )
    outdtype: _OutputDtype = Field("fp16", description="The output's dtype.")
    reduce_op: Word = Field("sum", description="The operator supports only sum.")

    @property
    def x(self) -> TensorSpec:
        return TensorSpec(
            "x", Role.DATA, self.input_tensor_shape, FORMATS[self.input_tensor_dtype], self.input_tensor_range
        )

    @property
    def is_mx(self) -> bool:
        return self.scales_dtype == E8M0.name

    @property
    def scales(self) -> TensorSpec:
        spec = TensorCells.of(self, "scales").spec(Role.SCALE, weight=True)
        # Scales that do not fit stay loose, so that a DFX scene can still draw them.
        fits = self.x.shape and self.scales_shape == _scales_shape(self.x.shape, self.is_mx)
        return replace(spec, applies_to="x", block=(1, MX_BLOCK if self.is_mx else _GROUP)) if fits else spec

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from (self.x, self.scales)

    def check(self) -> None:
        shape, hint = self.x.shape, " with MX scales" if self.is_mx else ""
        require(len(shape) in (2, 3), "input_tensor_shape", f"x is {list(shape)}, expected [BS,H] or [B,S,H]")
        require_dtype(self.scales, ("fp32", E8M0.name))
        require_dtype(self.x, FP8 if self.is_mx else _ELEMENTS, "input_tensor_dtype", hint)
        TensorCells.of(self, "scales").require_shape(
            _scales_shape(shape, self.is_mx), hint=hint or f", one for {_GROUP} values"
        )
        require(self.reduce_op == "sum", "reduce_op", f"the operator has only sum, not {self.reduce_op}")

    def term(self, x: Inputs[Value], ops: SmallOps) -> Value:
        return ops.dequantize(x.x, x.scales, FP32)

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        keywords = dtype_codes(x=self.x, scales=self.scales)
        if self.outdtype in _OUTPUT_CODES:
            keywords["output_dtype"] = _OUTPUT_CODES[self.outdtype]
        if self.reduce_op != "sum":
            keywords["reduce_op"] = self.reduce_op
        return {"output": getattr(kernels, self.entry)(x.x, x.scales, group.hcom, group.size, **keywords)}

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        choices = unfolded(point)
        dtype, is_mx = choices["dtype"], bool(choices["mx"])
        shape = (*filter(None, [point["batch"]]), point["m"], point["h"])
        return {
            **named_cells("input_tensor", shape, dtype, operand_range(dtype)),
            **named_cells("scales", _scales_shape(shape, is_mx), E8M0.name if is_mx else "fp32", (0.1, 2)),
            "outdtype": point["out"],
            "reduce_op": "sum",
        }

    def point(self) -> Point:
        *batch, m, h = self.x.shape
        choices: dict[str, Any] = {"m": m, "h": h, "batch": batch[0] if batch else None, "out": self.outdtype}
        return folded(type(self), choices | {"dtype": self.input_tensor_dtype, "mx": self.is_mx})


@register("aclnnQuantAllReduce")
class QuantAllReduce(QuantReduceOp):
    """Sums x * scales over the ranks in fp32. Every rank gets the sum."""

    entry = "quant_all_reduce"
    result_stem = "aclnnQuantAllreduce"
    sizes: ClassVar = {"m": Size(), "h": Size(1024, 8192, _GROUP)}
    limits = (
        *QuantReduceOp.limits,
        Limit(
            "the rows, B*S, divide by the ranks", lambda op: prod(op.x.shape[:-1]) % op.ranks == 0, late=True
        ),
    )
    models = _decoding(96, {"dsv3": 7168, "qwen": 4096})

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        return {"output": ops.cast(ops.all_reduce(self.term(x, ops)), FORMATS[self.outdtype])}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        return SavedForm({"family": "all_reduce"}, no_call=_NO_C_CALL, ranges=self.input_tensor_range)


@register("aclnnQuantReduceScatter")
class QuantReduceScatter(QuantReduceOp):
    """Sums x * scales over the ranks in fp32. The sum is a matrix, and rank r keeps row block r."""

    entry = "quant_reduce_scatter"
    result_stem = "aclnnQuantReducescatter"
    sizes: ClassVar = {**QuantAllReduce.sizes, "m": Size(divides_by_ranks=True)}
    models = _decoding(48, {"dsv3": 7168, "qwen": 5120})

    outdtype: _OutputDtype = Field(description="The output's dtype.")

    def check(self) -> None:
        super().check()
        require_even_shares(prod(self.x.shape[:-1]), self.ranks)

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        rows = self.term(x, ops).map(lambda tensor: tensor.flatten(0, -2))
        return {"output": ops.cast(ops.reduce_scatter(rows), FORMATS[self.outdtype])}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        golden = {"family": "reduce_scatter"}
        return SavedForm(
            golden, no_call=_NO_C_CALL, reference_in_output_dtype=True, ranges=self.input_tensor_range
        )
