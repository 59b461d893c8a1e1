"""Matmul, then all-reduce, in half precision."""

from typing import ClassVar

from pydantic import Field
from torch import Tensor

from mc2_harness.cases.columns import Switch
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.op_interface.small_ops import SmallOps
from mc2_harness.op_interface.space import Example, Point, Size
from mc2_harness.op_interface.values import Inputs, Outputs, Value
from mc2_harness.tensors.specs import Role, TensorSpec
from op_class.common import HALF, MatmulOp, world_sizes
from op_class.model_layers import row_parallel
from op_class.registry import register

_SMALL = {"m": 33, "k": 257, "n": 129}


@register("aclnnMatmulAllReduce")
class MatmulAllReduce(MatmulOp):
    """Sums x1 @ x2 + bias over the ranks; every rank gets the sum."""

    entry = "npu_mm_all_reduce_base"
    chips: ClassVar = {"910B": world_sizes(1, 8), "910D": world_sizes(1, 64)}
    x1_axes = (2, 3)
    sizes: ClassVar = {"m": Size(0), "k": Size(0), "n": Size(0)}
    options: ClassVar = {
        "dtype": HALF,
        "transposed": (False, True),
        "bias": (False, True),
        "batch": (None, 2, 3),
    }
    examples = (
        Example("one_token", {"m": 1, "k": 1024, "n": 512}),
        Example("inf", _SMALL, {"input_tensor_range": [("inf", "-inf"), (-1, 1), (-1, 1)]}),
        Example(
            "nan", _SMALL | {"dtype": "bf16"}, {"input_tensor_range": [("nan", "nan"), (-1, 1), (-1, 1)]}
        ),
        Example("positive", _SMALL | {"bias": True}, {"input_tensor_range": [(0, 1), (0, 1), (0, 10)]}),
        Example("overflow", _SMALL, {"input_tensor_range": [(-100, 100), (-100, 100), (-1, 1)]}),
        Example("tiny_values", _SMALL, {"input_tensor_range": [(-0.001, 0.001)] * 3}),
    )
    models = row_parallel(dtype="bf16", transposed=True)
    illegal = (
        Example("k_differs", _SMALL, {"input_tensor_shape": [[32, 256], [512, 128], [128]]}),
        Example("x2_has_3_axes", _SMALL, {"input_tensor_shape": [[32, 256], [2, 256, 128], [128]]}),
        Example("dtypes_differ", _SMALL, {"input_tensor_dtype": ["fp16", "bf16", "fp16"]}),
        Example("short_bias", _SMALL | {"bias": True}, {"input_tensor_shape": [[32, 256], [256, 128], [64]]}),
    )

    is_bias: Switch = Field(False, description="Every rank adds its bias, the third input, before the sum.")

    @property
    def bias(self) -> TensorSpec | None:
        return self.listed(2, "bias", Role.ADDEND) if self.is_bias else None

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        return {"output": ops.all_reduce(ops.add(ops.matmul(x.x1, x.x2), x.get("bias")))}

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        return {"output": kernels.npu_mm_all_reduce_base(x.x1, x.x2, group.hcom, **x.given("bias"))}

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        m, k, n = point["m"], point["k"], point["n"]
        x1 = [point["batch"], m, k] if point["batch"] else [m, k]
        return super().cells(point) | {
            "input_tensor_shape": [x1, [n, k] if point["transposed"] else [k, n], [n]],
            "input_tensor_dtype": [point["dtype"]] * 3,
            "input_tensor_range": [(-1, 1)] * 3,
            "is_bias": point["bias"],
        }

    def point(self) -> Point:
        shape = self.x1.shape
        return {**super().point(), "bias": self.is_bias, "batch": shape[0] if len(shape) == 3 else None}
