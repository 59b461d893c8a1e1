"""All-gather, then matmul, in half precision."""

from math import prod
from typing import ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.cases.columns import Switch
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import Argument, OutputFiles, SavedForm
from mc2_harness.op_interface.space import Point, Size
from mc2_harness.tensors.specs import TensorSpec
from op_class.common import HALF, MB, MatmulOp, world_sizes
from op_class.parts.model_layers import column_parallel
from op_class.parts.saved_forms import (
    GATHER,
    OUTPUT,
    listed_form,
    tensors,
)

_SMALL = {"m": 9, "k": 257, "n": 129, "gather_output": True}
GATHERED_FILES = {"gather_out": OutputFiles.called("gather_output")._replace(program="gatherout_npu.bin")}


GATHERED_SIZE = Limit(
    "the gathered x1 has at most 63 x 256 MB",
    lambda op: op.ranks * prod(op.x1.shape) * op.x1.format.bits // 8 <= 63 * 256 * MB,
    ["910D"],
    late=True,
)


def gathered_argument(x1: TensorSpec, is_checked: bool, scratch_shape: tuple[int, ...]) -> Argument:
    """The C symbol takes a tensor for the gathered x1 even if nobody reads it."""
    if is_checked:
        return Argument("tensor", "gather_out")
    return Argument("scratch", (x1.format.name, *scratch_shape))


@register("aclnnAllGatherMatmul")
class AllGatherMatmul(MatmulOp):
    """Each rank gathers x1 from all ranks, in rank order, and multiplies the result by its own x2."""

    entry = "npu_all_gather_base_mm"
    chips: ClassVar = {"910B": world_sizes(2, 8), "910C": world_sizes(2, 32), "910D": world_sizes(2, 32)}
    established_rule = "B-cascade"
    same_weights_same_output = True
    sizes: ClassVar = {"m": Size(0), "k": Size(256, 65534), "n": Size()}
    limits = (*MatmulOp.limits, GATHERED_SIZE)
    options: ClassVar = {"dtype": HALF, "transposed": (False, True), "gather_output": (False, True)}
    examples = (
        Example("one_token", {"m": 1, "k": 1024, "n": 512}),
        Example("inf_nan", _SMALL, {"input_tensor_range": [("inf", "nan"), (-1, 1)]}),
        Example("positive", _SMALL | {"dtype": "bf16"}, {"input_tensor_range": [(0, 10), (0, 1)]}),
    )
    models = column_parallel(dtype="bf16", transposed=True)
    illegal = (
        Example("k_below_256", _SMALL | {"k": 128}),
        Example("k_differs", _SMALL, {"input_tensor_shape": [[32, 256], [512, 128]]}),
        Example("x1_has_3_axes", _SMALL, {"input_tensor_shape": [[2, 32, 256], [256, 128]]}),
        Example("dtypes_differ", _SMALL, {"input_tensor_dtype": ["fp16", "bf16"]}),
    )

    gather_output: Switch = Field(False, description="Also return and check the gathered x1.")

    def symbol(self, chip: str | None) -> str:
        return "aclnnAllGatherMatmulV2" if chip == "910D" else self.name

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        gathered = ops.all_gather(x.x1)
        return {"output": ops.matmul(gathered, x.x2)} | (
            {"gather_out": gathered} if self.gather_output else {}
        )

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        keywords = {} if self.gather_output else {"gather_output": False}
        y, gathered = kernels.npu_all_gather_base_mm(x.x1, x.x2, group.hcom, group.size, **keywords)
        return {"output": y} | ({"gather_out": gathered} if self.gather_output else {})

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        return super().cells(point) | {"gather_output": point["gather_output"]}

    def point(self) -> Point:
        return {**super().point(), "gather_output": self.gather_output}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        gathered = gathered_argument(self.x1, self.gather_output, scratch_shape=(0,))
        arguments = [*tensors("x1", "x2", "bias"), *GATHER, OUTPUT, gathered]
        return listed_form(self, {"family": "all_gather_matmul"}, arguments, files=GATHERED_FILES)
