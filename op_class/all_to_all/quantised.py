"""A quantised matmul beside an even all-to-all."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from math import ceil
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.cases.columns import Integer, OneOf, Switch
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import Argument, SavedForm
from mc2_harness.op_interface.space import Point
from mc2_harness.tensors.formats import FORMATS, INT4, MX_BLOCK, Format
from mc2_harness.tensors.specs import HostInputs, TensorSpec
from op_class.all_to_all import quantisation
from op_class.all_to_all.operators import AlltoAllMatmul, MatmulAlltoAll
from op_class.all_to_all.quantisation import (
    C_TENSORS,
    MX_MODES,
    IsBias,
    OutputDtype,
    ScaleDtype,
    ScaleRange,
    X2Mode,
    X2ScaleShape,
)
from op_class.common import HALF, PLAIN, require, world_sizes
from op_class.parts.model_layers import decoding
from op_class.parts.modes import OFF_ON, Mode, folded, rounded_up, unfolded
from op_class.parts.named_tensors import SpareDtype, SpareInteger, SpareShape, named_cells, require_dtype
from op_class.parts.quant_formats import (
    BYTE_FLOATS,
    DYNAMIC,
    E4M3,
    E5M2,
    FP4,
    FP8,
    MX,
    PER_CHANNEL,
    PER_TOKEN,
    as_stored,
    operand_range,
)
from op_class.parts.saved_forms import NULL, OUTPUT, integers, listed_form, tensors
from op_class.parts.scaling import GroupSize, Scaling

_CHIPS = {"910B": world_sizes(2, 8), "910D": world_sizes(2, 16)}
_OPERANDS = ("int8", "int4", *BYTE_FLOATS, *FP4)
_WORLD = Argument("group", "world")
# commQuantMode and commQuantDtype.
_PLAIN_TRAFFIC = (0, -1)
# CANN's numbers for the floats to which x1 is quantised.
_FLOAT_CODES = {35: E5M2, 36: E4M3}
_CODE_NUMBERS = {name: number for number, name in _FLOAT_CODES.items()}
_INT4_PER_WORD = 8

_SMALL = {"m": 48, "k": 64, "n": 144}
_INT8, _FP8 = Mode.of(dtype="int8"), Mode.of(dtype=E4M3)
_TO_INT8, _TO_FP8 = Mode.of(dtype="fp16", dtype2="int8"), Mode.of(dtype="bf16", dtype2=E4M3, codes=E4M3)
_ON_910B, _ON_910D = {"out": "bf16", "transposed": False}, {"out": "bf16", "transposed": True}


def _in_mode(examples: tuple[Example, ...], suffix: str, mode: Mode, **options: object) -> Iterator[Example]:
    for each in examples:
        point = {name: value for name, value in each.point.items() if name != "dtype"}
        yield replace(each, label=f"{each.label}_{suffix}", point={**point, "mode": mode, **options})


def _illegal(*examples: Example, modes: tuple[Mode, Mode]) -> tuple[Example, ...]:
    """For each of the two chips."""
    shared = (
        Example("short_x2_scale", _SMALL, {"x2_scale_shape": [64]}),
        Example("empty_x2", _SMALL | {"n": 0}),
    )
    return (
        *_in_mode((*shared, *examples), "int8", modes[0]),
        *_in_mode((*shared, *examples), "fp8", modes[1]),
    )


@register("aclnnQuantMatmulAlltoAll")
class QuantMatmulAlltoAll(MatmulAlltoAll):
    """Like aclnnMatmulAlltoAll, for MX inputs, or for int8 or fp8 inputs with row and column scales."""

    entry = "npu_quant_matmul_all_to_all"
    chips: ClassVar = _CHIPS
    fewest_shipped_cases, most_pair_cases = 12, 6
    limits = (*quantisation.LIMITS, Limit("int4 is not supported", lambda op: op.x1.format is not INT4))
    options: ClassVar = {
        "mode": (_INT8, Mode.of(dtype=E5M2, dtype2=E4M3), *MX_MODES),
        "out": PLAIN,
        "transposed": OFF_ON,
        "bias": (True, False),
    }
    examples = (
        Example("bf16_bias", _SMALL | {"out": "bf16"}, {"input_tensor_dtype": ["int8", "int8", "bf16"]}),
        Example("fp8_bias", _SMALL | {"mode": _FP8}),
    )
    models = (
        *_in_mode(MatmulAlltoAll.models, "w8a8", _INT8, **_ON_910B),
        *_in_mode(MatmulAlltoAll.models, "mx", MX_MODES[0], **_ON_910D),
    )
    illegal = (
        *_illegal(
            Example("n_does_not_divide", _SMALL | {"n": 129}),
            Example("short_x1_scale", _SMALL, {"x1_scale_shape": [47]}),
            modes=(_INT8, _FP8),
        ),
        Example("no_bias", _SMALL, {"is_bias": False}),
    )

    is_bias: IsBias = False
    output_dtype: OutputDtype
    x1_quant_mode: Annotated[Integer, OneOf(PER_TOKEN, MX)] = Field(
        PER_TOKEN, description="3: a scale for each row. 6: MX."
    )
    x2_quant_mode: X2Mode = PER_CHANNEL
    x1_scale_shape: SpareShape = Field(None, description="The shape of x1's scale: [M].")
    x1_scale_dtype: ScaleDtype = None
    x1_scale_range: ScaleRange = (-1, 1)
    x2_scale_shape: X2ScaleShape = None
    x2_scale_dtype: ScaleDtype = None
    x2_scale_range: ScaleRange = (-1, 1)
    group_size: GroupSize = -1

    @cached_property
    def scaling(self) -> Scaling:
        return quantisation.scaling_of(self, self.x1_quant_mode == MX, True, self.group_size)

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from (*super().inputs(rank), *self.scaling.inputs())

    def check_dtypes(self) -> None:
        self.scaling.check_operands(("int8", *BYTE_FLOATS, *FP4), self.bias, (self.output_dtype, "fp32"))
        quantisation.check_scales(self.scaling, self.x1_quant_mode, self.x2_quant_mode)

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        def product(x2: Value, scale: Value, bias: Value | None) -> Value:
            scaled = partial(
                ops.quant_matmul, x.x1, x2, self.output_dtype, left_scale=x.x1_scale, right_scale=scale
            )
            return quantisation.with_bias(self.scaling, scaled, bias, ops)

        blocks = ops.all_to_all(ops.in_column_blocks(self.ranks, product, x.x2, x.x2_scale, x.get("bias")))
        return {"output": blocks.map(lambda by_source: by_source.flatten(0, 1))}

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        y = kernels.npu_quant_matmul_all_to_all(
            x.x1,
            x.x2,
            group.hcom,
            group.size,
            x1_quant_mode=self.x1_quant_mode,
            x2_quant_mode=self.x2_quant_mode,
            y_dtype=FORMATS[self.output_dtype].stored,
            **quantisation.keywords_of(self.scaling, x),
        )
        return {"output": y}

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        choices = unfolded(point)
        choices["transposed"] |= bool(choices["blocking"])
        if choices["dtype"] in FP4:
            choices["k"] = rounded_up(choices["k"], 2) + ceil(choices["k"] / MX_BLOCK) % 2 * MX_BLOCK
        return quantisation.cells_for(super().cells(choices), choices)

    def point(self) -> Point:
        return folded(type(self), {**super().point(), **self.scaling.choices(), "out": self.output_dtype})

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        modes = integers(self.x1_quant_mode, self.x2_quant_mode, *_PLAIN_TRAFFIC, self.scaling.packed_block)
        arguments = [*C_TENSORS, NULL, _WORLD, *modes, *integers(self.x1_transpose, False), OUTPUT]
        return listed_form(self, {"family": "matmul_all_to_all"}, arguments)


@register("aclnnAlltoAllQuantMatmul")
class AlltoAllQuantMatmul(AlltoAllMatmul):
    """Like aclnnAlltoAllMatmul, with a quantised x2. An unquantised x1 is quantised after the all-to-all."""

    entry = "npu_all_to_all_quant_matmul"
    chips: ClassVar = _CHIPS
    fewest_shipped_cases, most_pair_cases = 0, 5
    limits = (
        *quantisation.LIMITS,
        Limit("mode 3 supports only int4", lambda op: op.x1_quant_mode != PER_TOKEN or op.x1.format is INT4),
        Limit("x2 has a K of at most 35000", lambda op: op.x2.shape[0] <= 35000, ["910B"]),
        Limit(
            "in mode 7, x2's K is a multiple of 16, and the output has x1's dtype",
            lambda op: not op.codes or (op.x2.shape[0] % 16 == 0 and op.output_dtype == op.x1.format.name),
            ["910B"],
        ),
        Limit("mode 7 does not support x1_scale", lambda op: not (op.codes and op.is_x1_scale), ["910D"]),
    )
    options: ClassVar = {
        "mode": (
            _TO_INT8,
            Mode.of(dtype="bf16", dtype2="int8", smooth=True),
            Mode.of(dtype="fp16", dtype2="int4", smooth=True),
            Mode.of(dtype="int4"),
            _TO_FP8,
            Mode.of(dtype="fp16", dtype2=E4M3, codes=E5M2),
            *MX_MODES,
        ),
        "out": PLAIN,
        "transposed": OFF_ON,
        "bias": (True, False),
        "exchanged_out": (True, False),
    }
    examples = (Example("plain", _SMALL), Example("fp8_bias", _SMALL | {"mode": _TO_FP8}))
    models = (
        *_in_mode(decoding(AlltoAllMatmul.models), "w8a8", Mode.of(dtype="bf16", dtype2="int8"), **_ON_910B),
        *_in_mode(decoding(AlltoAllMatmul.models), "fp8", _TO_FP8, **_ON_910D),
        *_in_mode(AlltoAllMatmul.models, "mx", MX_MODES[0], **_ON_910D),
    )
    illegal = (
        *_illegal(Example("m_does_not_divide", _SMALL | {"m": 33}), modes=(_TO_INT8, _TO_FP8)),
        Example("short_smooth", _SMALL, {"is_x1_scale": True, "x1_scale_shape": [64]}),
    )

    is_bias: IsBias = False
    output_dtype: OutputDtype
    x1_quant_mode: Annotated[Integer, OneOf(DYNAMIC, PER_TOKEN, MX)] = Field(
        DYNAMIC,
        description="7: the kernel quantises each row after the all-to-all. 3: x1_scale has a scale for "
        "each row. 6: MX.",
    )
    x2_quant_mode: X2Mode = PER_CHANNEL
    x1_quant_dtype: SpareInteger = Field(
        35, description="The dtype that mode 7 quantises x1 to, if x2 is fp8. 35: fp8_e5m2. 36: fp8_e4m3fn."
    )
    is_x1_scale: Switch = Field(
        False, description="In mode 7, apply x1_scale as a smoothing scale before quantising."
    )
    x1_scale_shape: SpareShape = Field(
        None, description="Mode 7: [W*K]. Mode 3: [M], and rank r reads only block r."
    )
    x1_scale_dtype: SpareDtype = Field(None, description="Mode 7: x1's dtype. Mode 3: fp32.")
    x1_scale_range: ScaleRange = (-1, 1)
    x2_scale_shape: X2ScaleShape = None
    x2_scale_dtype: ScaleDtype = None
    x2_scale_range: ScaleRange = (-1, 1)
    group_size: GroupSize = -1

    @cached_property
    def scaling(self) -> Scaling:
        has_x1_scale = self.x1_quant_mode != DYNAMIC or self.is_x1_scale
        return quantisation.scaling_of(self, self.x1_quant_mode == MX, has_x1_scale, self.group_size)

    @property
    def codes(self) -> Format | None:
        """The dtype to which the kernel quantises the joined rows."""
        if self.x1_quant_mode != DYNAMIC:
            return None
        if not self.x2.format.is_float:
            return self.x2.format
        require(self.x1_quant_dtype in _FLOAT_CODES, "x1_quant_dtype", "expected 35 (e5m2) or 36 (e4m3fn)")
        return FORMATS[_FLOAT_CODES[self.x1_quant_dtype or 0]]

    @property
    def float_codes(self) -> Format:
        """The argument x1_quant_dtype. Graphs demand it even where it has no effect."""
        return self.codes if self.codes and self.codes.is_float else FORMATS[E5M2]

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield from (*super().inputs(rank), *self.scaling.inputs())

    def check_dtypes(self) -> None:
        scaling, column, k = self.scaling, "input_tensor_dtype", self.x1.shape[1]
        if not self.codes:
            scaling.check_operands(_OPERANDS, self.bias, (self.output_dtype, "fp32"))
        else:
            require_dtype(self.x1, HALF, column, " in mode 7")
            require_dtype(self.x2, ("int8", "int4", *FP8), column, " in mode 7")
            if self.bias:
                require_dtype(self.bias, ["fp32", *[self.x1.format.name] * (not self.codes.is_float)], column)
            if scaling.x1_cells and scaling.x1_scale:
                require_dtype(scaling.x1_scale, [self.x1.format.name], hint=", x1's dtype")
                scaling.x1_cells.require_shape([self.inner_size], hint=", one for each row of x2")
        quantisation.check_scales(scaling, self.x1_quant_mode, self.x2_quant_mode)
        require(
            not scaling.blocking or k % 64 == 0,
            "input_tensor_shape",
            f"MX needs a K that divides by 64, not {k}",
        )
        require(
            self.x1.format.bits > 4 or not self.x1_transpose, "x1_transpose", "a 4-bit x1 is packed along K"
        )
        for spec in (self.x1, self.x2):
            message = f"{spec.name} is int4, eight to an int32, so its last axis must be a multiple of 8"
            require(
                spec.format is not INT4 or spec.stored_shape[-1] % _INT4_PER_WORD == 0,
                "input_tensor_shape",
                message,
            )

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        joined, x1_scale = self.exchanged(x.x1, ops), x.get("x1_scale")
        if self.codes:
            step = partial(ops.dynamic_quant_matmul, codes=self.codes, smooth=x1_scale)
        elif self.scaling.blocking:
            step = partial(ops.quant_matmul, left_scale=self.exchanged(x.x1_scale, ops))
        else:  # These scales do not travel.
            own = x.x1_scale.map(lambda scales: scales.tensor_split(self.ranks)[ops.group.rank])
            step = partial(ops.quant_matmul, left_scale=own)
        product = partial(step, joined, x.x2, self.output_dtype, right_scale=x.x2_scale)
        output = quantisation.with_bias(self.scaling, product, x.get("bias"), ops)
        return {"output": output} | ({"all_to_all_out": joined} if self.all2all_out_flag else {})

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        y, joined = kernels.npu_all_to_all_quant_matmul(
            _as_passed(x.x1, self.x1),
            _as_passed(x.x2, self.x2),
            group.hcom,
            group.size,
            all2all_out_flag=self.all2all_out_flag,
            x1_quant_mode=self.x1_quant_mode,
            x2_quant_mode=self.x2_quant_mode,
            y_dtype=FORMATS[self.output_dtype].stored,
            x1_quant_dtype=self.float_codes.stored,
            **quantisation.keywords_of(self.scaling, x),
        )
        return {"output": y} | (
            {"all_to_all_out": as_stored(joined, self.x1)} if self.all2all_out_flag else {}
        )

    def sharpen_probe(self, inputs: HostInputs, rank: int, is_gentle: bool) -> None:
        if codes := self.codes:
            quantisation.add_peaks(inputs["x1"], rank, self.ranks, is_gentle)
            if self.is_bias and codes.is_float:  # It is added to sums of codes.
                inputs["bias"] *= codes.largest

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        choices = unfolded(point)
        x1, x2 = choices["dtype"], choices["dtype2"] or choices["dtype"]
        choices["transposed"] |= bool(choices["blocking"])
        choices["k"] = rounded_up(choices["k"], 64 if choices["blocking"] else 8 if "int" in x2 else 1)
        choices["n"] = rounded_up(choices["n"], _INT4_PER_WORD if x2 == "int4" else 1)
        if x1 in HALF and "int" in x2:
            choices["out"] = x1
        cells = quantisation.cells_for(super().cells(choices), choices)
        return cells | (_dynamic_cells(choices) if x1 in HALF else {})

    def point(self) -> Point:
        codes, choices = self.codes, {**super().point(), **self.scaling.choices(), "out": self.output_dtype}
        choices |= {"codes": codes and codes.is_float and codes.name, "smooth": codes and self.is_x1_scale}
        return folded(type(self), choices)

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        codes = self.codes
        number = _CODE_NUMBERS[self.float_codes.name]
        modes = integers(
            self.x1_quant_mode, self.x2_quant_mode, *_PLAIN_TRAFFIC, number, self.scaling.packed_block
        )
        arguments = [*C_TENSORS, _WORLD, NULL, *modes, *integers(self.x1_transpose, False)]
        golden: dict[str, object] = {"family": "all_to_all_matmul", "codes": codes and codes.name}
        return listed_form(self, golden, [*arguments, *tensors("output", "all_to_all_out")])


def _as_passed(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """This entry takes int4 as int32."""
    if spec.format is not INT4:
        return tensor
    return tensor.mT.view(torch.int32).mT if spec.transposed else tensor.view(torch.int32)


def _dynamic_cells(choices: dict[str, Any]) -> dict[str, object]:
    x2, codes = choices["dtype2"], choices["codes"]
    largest_bias = 10 * int(FORMATS[codes].largest) if codes else 10
    cells = {
        "input_tensor_range": [(-1, 1), operand_range(x2), (-largest_bias, largest_bias)],
        "x1_quant_mode": DYNAMIC,
        "is_x1_scale": bool(choices["smooth"]),
        **named_cells("x1_scale", [choices["k"] * choices["ranks"]], choices["dtype"], (0.5, 2)),
        "x2_scale_range": (0.002, 0.02) if x2 == "int8" else (0.05, 0.2),
    }
    return cells | ({"x1_quant_dtype": _CODE_NUMBERS[codes]} if codes else {})
