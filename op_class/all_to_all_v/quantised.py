"""A quantised grouped matmul beside an uneven all-to-all."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.cases.columns import Integer
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Point
from mc2_harness.tensors.specs import TensorSpec
from op_class.all_to_all_v import quantisation
from op_class.all_to_all_v.base import SMALL
from op_class.all_to_all_v.operators import AlltoAllvGroupedMatMul, GroupedMatMulAlltoAllv, model_cases
from op_class.all_to_all_v.quantisation import (
    C_TENSORS,
    MODES,
    OutputDtypes,
    QuantMode,
    ScaleDtypes,
    ScaleRanges,
    Scales,
    ScaleShapes,
    SharedMode,
)
from op_class.common import HALF, world_sizes
from op_class.parts.modes import OFF_ON, folded, unfolded
from op_class.parts.quant_formats import as_stored
from op_class.parts.saved_forms import NULL, integers, tensors
from op_class.parts.scaling import GroupSize

_CHIPS = {"910D": world_sizes(2, 256)}
_OPTIONS = {
    "mode": MODES,
    "out": HALF,
    "routing": ("random", "skewed", "empty_ranks"),
    **dict.fromkeys(("transposed", "shared", "shared_transposed"), OFF_ON),
}
_EXAMPLES = (
    Example("one_expert", SMALL | {"e": 1, "shared": True}),
    Example("empty_experts", SMALL | {"e": 4, "mode": MODES[1]}, {"routing": "empty_experts"}),
)
_ILLEGAL = (
    Example("k_differs", SMALL, {"input_tensor_shape": [[512, 64], [2, 128, 32]]}),
    Example("two_weight_scales", SMALL, {"input_scales_shape": [[1], [2]]}),
    Example("fp16_scales", SMALL, {"input_scales_dtype": ["fp16", "fp16"]}),
    Example("k2_above_12288", SMALL | {"shared": True, "k2": 12289}),
)
# The strides say whether the weights are transposed, as when torch_npu calls.
_NOT_TRANSPOSED = integers(False, False)


def _models(down: bool) -> tuple[Example, ...]:
    options = {"mode": MODES[1], "out": "bf16"}
    return tuple(
        replace(each, point={**_without(each.point, "dtype"), **options}) for each in model_cases(down)
    )


def _without(point: Point, *names: str) -> dict[str, Any]:
    return {name: value for name, value in point.items() if name not in names}


@register("aclnnAlltoAllvQuantGroupedMatMul")
class AlltoAllvQuantGroupedMatMul(AlltoAllvGroupedMatMul):
    """Like aclnnAlltoAllvGroupedMatMul, for MX inputs, or for hif8 inputs with one scale per tensor."""

    entry = "npu_alltoallv_quant_gmm"
    chips: ClassVar = _CHIPS
    fewest_shipped_cases, most_pair_cases = 0, 6
    limits = (*(each for each in AlltoAllvGroupedMatMul.limits if not each.before), *quantisation.LIMITS)
    options: ClassVar = {**_OPTIONS, "zero_rank": OFF_ON, "permute_out": OFF_ON}
    examples = _EXAMPLES
    models = _models(down=False)
    illegal = (Example("49_experts", SMALL | {"e": 49}), *_ILLEGAL)
    mode_columns: ClassVar = (
        "gmmx_quant_mode",
        "gmm_weight_quant_mode",
        "mmx_quant_mode",
        "mm_weight_quant_mode",
    )

    output_tensor_dtype: OutputDtypes
    input_scales_shape: ScaleShapes = ()
    input_scales_dtype: ScaleDtypes = ()
    input_scales_range: ScaleRanges = ()
    gmmx_quant_mode: QuantMode
    gmm_weight_quant_mode: QuantMode
    mmx_quant_mode: SharedMode = None
    mm_weight_quant_mode: SharedMode = None
    group_size: GroupSize = -1

    @classmethod
    def first_declarations(cls) -> dict[str, Any]:
        return {}

    @cached_property
    def scales(self) -> Scales:
        return Scales.of(self, self.mode_columns)

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        # The kernel applies its own scale to every row that arrives.
        return self.scales.inputs(rank, is_x_scale_shared=True)

    def check_dtypes(self) -> None:
        self.scales.check()

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        route, scales = self.route(ops.group.rank), self.scales
        permuted = route.to_experts(x.gmm_x, ops)
        scale = route.to_experts(x.gmm_x_scale, ops) if scales.is_mx else x.gmm_x_scale
        return {
            "out": scales.experts_output(permuted, scale, route.expert_ends, x, ops),
            **scales.shared_output(x, ops),
            **({"permute_out": permuted} if self.permute_out_flag else {}),
        }

    def prepare(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> Any:
        return self.scales.prepared(x, group.rank)

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        out, mm_out, permuted = self.scales.call(
            kernels.npu_alltoallv_quant_gmm, x, group.ep, permute_out_flag=self.permute_out_flag
        )
        return {
            "out": out,
            **({"mm_out": mm_out} if self.mm_out_flag else {}),
            **({"permute_out": as_stored(permuted, self.gmm_x)} if self.permute_out_flag else {}),
        }

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        choices = quantisation.completed(unfolded(point))
        return super().cells(choices) | quantisation.cells_for(choices, cls.mode_columns)

    def point(self) -> Point:
        return folded(type(self), {**super().point(), **self.scales.choices()})

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        arguments = [
            *C_TENSORS,
            *self.scales.c_modes,
            *self.exchange_arguments(rank),
            *_NOT_TRANSPOSED,
            *integers(self.scales.packed_block, self.permute_out_flag),
            *tensors("out", "mm_out", "permute_out"),
        ]
        return self.scales.form(super().saved_form(rank, chip), arguments)


@register("aclnnQuantGroupedMatMulAlltoAllv")
class QuantGroupedMatMulAlltoAllv(GroupedMatMulAlltoAllv):
    """Like aclnnGroupedMatMulAlltoAllv, for MX inputs, or for hif8 inputs with one scale per tensor."""

    entry = "npu_quant_gmm_alltoallv"
    chips: ClassVar = _CHIPS
    fewest_shipped_cases, most_pair_cases = 0, 6
    limits = (*(each for each in GroupedMatMulAlltoAllv.limits if not each.before), *quantisation.LIMITS)
    options: ClassVar = {**_OPTIONS, "zero_rank": (False,)}
    examples = _EXAMPLES
    models = _models(down=True)
    illegal = (Example("33_experts", SMALL | {"e": 33}), *_ILLEGAL)
    mode_columns: ClassVar = (
        "gmmx_quant_mode",
        "gmmweight_quant_mode",
        "mm_quant_mode",
        "mmweight_quant_mode",
    )

    output_tensor_dtype: OutputDtypes
    input_scales_shape: ScaleShapes = ()
    input_scales_dtype: ScaleDtypes = ()
    input_scales_range: ScaleRanges = ()
    gmmx_quant_mode: QuantMode
    gmmweight_quant_mode: QuantMode
    mm_quant_mode: SharedMode = None
    mmweight_quant_mode: SharedMode = None
    comm_quant_mode: Integer = Field(
        0, description="No effect. CANN reserves this argument, and the tool always passes 0."
    )
    group_size: GroupSize = -1

    @classmethod
    def first_declarations(cls) -> dict[str, Any]:
        return {}

    @cached_property
    def scales(self) -> Scales:
        return Scales.of(self, self.mode_columns)

    def inputs(self, rank: int) -> Iterator[TensorSpec]:
        return self.scales.inputs(rank, is_x_scale_shared=False)

    def check_dtypes(self) -> None:
        self.scales.check()

    def symbol(self, chip: str | None) -> str | None:
        return None

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        route = self.route(ops.group.rank)
        products = self.scales.experts_output(x.gmm_x, x.gmm_x_scale, route.expert_ends, x, ops)
        return {"out": route.from_experts(products, ops), **self.scales.shared_output(x, ops)}

    def prepare(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> Any:
        return self.scales.prepared(x, group.rank)

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        # Graphs demand the reserved mode.
        out, mm_out = self.scales.call(kernels.npu_quant_gmm_alltoallv, x, group.ep, comm_quant_mode=0)
        return {"out": out} | ({"mm_out": mm_out} if self.mm_out_flag else {})

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        choices = quantisation.completed(unfolded(point))
        return super().cells(choices) | quantisation.cells_for(choices, cls.mode_columns)

    def point(self) -> Point:
        return folded(type(self), {**super().point(), **self.scales.choices()})

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        arguments = [
            *C_TENSORS,
            NULL,
            *self.scales.c_modes,
            *integers(0, -1, self.scales.packed_block),  # The traffic is not quantised.
            *self.exchange_arguments(rank),
            *_NOT_TRANSPOSED,
            *tensors("out", "mm_out"),
        ]
        return self.scales.form(super().saved_form(rank, chip), arguments)
