"""All-gather along the batch or the sequence, then int8 matmul."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.cases.columns import Dtype, Integer, OneOf, Switch
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Point, Size
from mc2_harness.tensors.formats import BF16, FORMATS
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.common import HALF, MC2_OP, IsNz, require, world_sizes
from op_class.parts.model_layers import column_parallel
from op_class.parts.modes import OFF_ON, Mode, folded, unfolded
from op_class.parts.named_tensors import (
    SpareDtype,
    SpareRange,
    SpareShape,
    TensorCells,
    named_cells,
    require_dtype,
)
from op_class.parts.quant_formats import (
    SCALE_DTYPES,
    column_scale_shapes,
    operand_range,
    weight_scale_range,
)
from op_class.parts.saved_forms import (
    listed_form,
    with_outer_reference,
)

_SMALL = {"b": 2, "m": 9, "k": 257, "n": 129}


@register("aclnnAllGatherQuantBatchMatMul")
class AllGatherQuantBatchMatMul(MC2_OP):
    """Gathers int8 x1 [B,S,K] and pertoken_scale from all ranks.

    Then computes (x1 @ x2 + bias) * pertoken_scale * dequant_scale, with an int8 x2.
    """

    entry = "npu_all_gather_quant_bmm"
    chips: ClassVar = {"910B": world_sizes(2, 8)}
    result_stem = "allgather_quant_bmm"
    sizes: ClassVar = {"b": Size(), "m": Size(), "k": Size(), "n": Size()}
    options: ClassVar = {
        "mode": (
            Mode.of(out="fp16", scale="int64"),
            Mode.of(out="bf16", scale="bf16"),
            Mode.of(out="fp16", scale="fp32"),
            Mode.of(out="bf16", scale="fp32"),
        ),
        "pertoken": (None, "flat", "by_batch"),
        "gather_axis": (0, 1),
        **dict.fromkeys(("bias", "gather_output", "transposed", "nz"), OFF_ON),
    }
    examples = (
        Example("one_token", {"k": 1024, "n": 512}),
        Example("positive", _SMALL | {"bias": True}, {"input_tensor_range": [(0, 10)] * 3}),
    )
    models = column_parallel(mode=options["mode"][1], pertoken="flat", gather_axis=1, transposed=True)
    illegal = (
        Example("k_differs", _SMALL, {"input_tensor_shape": [[2, 9, 256], [512, 129], [129]]}),
        Example("x1_has_2_axes", _SMALL, {"input_tensor_shape": [[18, 257], [257, 129], [129]]}),
        Example("short_scale", _SMALL, {"dequant_scale_shape": [64]}),
        Example("short_pertoken", _SMALL | {"pertoken": "flat"}, {"pertoken_scale_shape": [9]}),
    )

    is_nz: IsNz = False
    is_bias: Switch = Field(False, description="Add the bias (the third input) before scaling.")
    is_trans: Switch = Field(False, description="x2 is stored as [N,K]. Still write its shape as [K,N].")
    dequant_scale_shape: SpareShape = Field(None, description="The shape of x2's scale: [N].")
    dequant_scale_dtype: SpareDtype = Field(None, description="fp32, bf16, or int64 for a packed scale.")
    dequant_scale_range: SpareRange = Field((-1, 1), description="(low, high) of x2's scale.")
    is_pertoken_scale: Switch = Field(False, description="Multiply each row of x1 @ x2 by its own scale.")
    pertoken_scale_shape: SpareShape = Field(None, description="The shape of x1's scale: [B*S] or [B,S].")
    pertoken_scale_dtype: SpareDtype = Field(None, description="The dtype of x1's scale: fp32.")
    pertoken_scale_range: SpareRange = Field((-1, 1), description="(low, high) of x1's scale.")
    gather_axis: Annotated[Integer, OneOf(0, 1)] = Field(
        0, description="0: the output is [W*B,S,N]. 1: the output is [B,W*S,N]."
    )
    gather_output: Switch = Field(False, description="Also return and check the gathered inputs.")
    output_dtype: Annotated[Dtype, OneOf(*HALF)] = Field("fp16", description="The output's dtype.")

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        yield self.listed(0, "x1", Role.LEFT)
        x2 = self.listed(1, "x2", Role.RIGHT, nz=self.is_nz)
        yield replace(x2, transposed=self.is_trans and len(x2.shape) > 1)
        yield TensorCells.of(self, "dequant_scale").spec(Role.SCALE, weight=True)
        if self.is_bias:
            yield self.listed(2, "bias", Role.ADDEND)
        if self.is_pertoken_scale:
            yield TensorCells.of(self, "pertoken_scale").spec(Role.SCALE)

    def check(self) -> None:
        x = Inputs({spec.name: spec for spec in self.inputs(0)})
        column = "input_tensor_shape"
        require(len(x.x1.shape) == 3, column, f"x1 is {list(x.x1.shape)}, expected [B,S,K]")
        require(len(x.x2.shape) == 2, column, f"x2 is {list(x.x2.shape)}, expected [K,N]")
        (b, s, k), (x2_k, n) = x.x1.shape, x.x2.shape
        require(
            k == x2_k, column, f"x1 has K={k} but x2 has K={x2_k}. x2 is written [K,N], even with is_trans"
        )
        for operand in (x.x1, x.x2):
            require_dtype(operand, ["int8"], "input_tensor_dtype")
        TensorCells.of(self, "dequant_scale").require_shape(*column_scale_shapes(n).values())
        require_dtype(x.dequant_scale, SCALE_DTYPES)
        if self.is_bias:
            require(x.bias.shape == (n,), column, f"the bias is {list(x.bias.shape)}, expected [{n}]")
            require_dtype(x.bias, ("int32", "fp32", *HALF), "input_tensor_dtype")
        if self.is_pertoken_scale:
            TensorCells.of(self, "pertoken_scale").require_shape((b * s,), (b, s))
            require_dtype(x.pertoken_scale, ["fp32"])

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        def gathered(own: Value) -> Value:
            axis, by_rank = self.gather_axis, ops.all_gather(own.map(lambda tensor: tensor[None]))
            return by_rank.map(lambda tensor: tensor.transpose(0, axis).flatten(axis, axis + 1))

        copies = {"gather_out": gathered(x.x1)}
        if self.is_pertoken_scale:
            by_batch = x.pertoken_scale.map(lambda tensor: tensor.view(x.x1.shape[:2]))
            copies["gather_pertoken"] = gathered(by_batch).map(Tensor.flatten)
        out = FORMATS[self.output_dtype]
        output = ops.quant_matmul(
            copies["gather_out"],
            x.x2,
            out,
            left_scale=copies.get("gather_pertoken"),
            right_scale=x.dequant_scale,
            bias=x.get("bias"),
        )
        return {"output": output} | (copies if self.gather_output else {})

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        y, gathered, scales = kernels.npu_all_gather_quant_bmm(
            x.x1,
            x.x2,
            x.dequant_scale,
            group.hcom,
            group.size,
            # No document gives the defaults of these two.
            gather_axis=self.gather_axis,
            gather_output=self.gather_output,
            **x.given("bias", "pertoken_scale"),
            **({"output_dtype": BF16.stored} if self.output_dtype == "bf16" else {}),
        )
        copies = {"gather_out": gathered}
        if self.is_pertoken_scale:
            # No document gives the shape of the gathered scales.
            copies["gather_pertoken"] = scales.flatten() if isinstance(scales, Tensor) else scales
        return {"output": y} | (copies if self.gather_output else {})

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        choices = unfolded(point)
        b, m, k, n = (point[size] for size in cls.sizes)
        return {
            "input_tensor_shape": [[b, m, k], [k, n], [n]],
            "input_tensor_dtype": ["int8", "int8", "int32"],
            "input_tensor_range": [operand_range("int8")] * 2 + [(-30000, 30000)],
            "is_bias": point["bias"],
            "is_trans": point["transposed"],
            "is_nz": point["nz"],
            **named_cells("dequant_scale", [n], choices["scale"], weight_scale_range("int8")),
            "is_pertoken_scale": bool(point["pertoken"]),
            **named_cells(
                "pertoken_scale", [b, m] if point["pertoken"] == "by_batch" else [b * m], "fp32", (0.5, 2)
            ),
            "gather_axis": point["gather_axis"],
            "gather_output": point["gather_output"],
            "output_dtype": choices["out"],
        }

    def point(self) -> Point:
        (b, m, k), (_, n), *_ = self.input_tensor_shape
        pertoken = "by_batch" if self.pertoken_scale_shape == (b, m) else "flat"
        choices = {
            "b": b,
            "m": m,
            "k": k,
            "n": n,
            "out": self.output_dtype,
            "scale": self.dequant_scale_dtype,
            "bias": self.is_bias,
            "transposed": self.is_trans,
            "nz": self.is_nz,
            "gather_axis": self.gather_axis,
            "gather_output": self.gather_output,
            "pertoken": pertoken if self.is_pertoken_scale else None,
        }
        return folded(type(self), choices)

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        files = {
            "output": with_outer_reference("cpu_output", "output"),
            "gather_out": with_outer_reference("gather_out", "gatherout"),
            "gather_pertoken": with_outer_reference("gather_pertoken_output", "gather_pertoken"),
        }
        return listed_form(
            self, {"family": "all_gather_matmul", "gather_axis": self.gather_axis}, files=files
        )
