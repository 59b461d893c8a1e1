"""Matmul, then reduce-scatter, in half precision."""

from typing import ClassVar

from torch import Tensor

from mc2_harness import Example, register
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Size
from op_class.common import HALF, MB, MatmulOp, require_even_shares, world_sizes
from op_class.parts.model_layers import row_parallel
from op_class.parts.saved_forms import (
    OUTPUT,
    REDUCE,
    listed_form,
    tensors,
)

_SMALL = {"m": 48, "k": 257, "n": 129}
PRODUCT_SIZE = Limit(
    "the product [M,N] has at most 16 x 256 MB",
    lambda op: op.x1.shape[0] * op.x2.shape[1] * op.output_format.bits // 8 <= 16 * 256 * MB,
    ["910D"],
    late=True,
)


@register("aclnnMatmulReduceScatter")
class MatmulReduceScatter(MatmulOp):
    """Sums x1 @ x2 over the ranks. Rank r keeps row block r of the sum."""

    entry = "npu_mm_reduce_scatter_base"
    chips: ClassVar = {"910B": world_sizes(2, 8), "910C": world_sizes(2, 32), "910D": world_sizes(2, 32)}
    sizes: ClassVar = {"m": Size(divides_by_ranks=True), "k": Size(256, 65534), "n": Size()}
    limits = (*MatmulOp.limits, PRODUCT_SIZE)
    options: ClassVar = {"dtype": HALF, "transposed": (False, True)}
    examples = (
        Example("inf", _SMALL, {"input_tensor_range": [("inf", "-inf"), (-1, 1)]}),
        Example("nan", _SMALL | {"dtype": "bf16"}, {"input_tensor_range": [(-1, 1), ("nan", "nan")]}),
        Example("positive", _SMALL, {"input_tensor_range": [(0, 1), (0, 1)]}),
    )
    models = row_parallel(dtype="bf16", transposed=True)
    illegal = (
        Example("k_below_256", _SMALL | {"k": 128}),
        Example("k_differs", _SMALL, {"input_tensor_shape": [[32, 256], [512, 128]]}),
        Example("m_does_not_divide", _SMALL | {"m": 33}),
        Example("dtypes_differ", _SMALL, {"input_tensor_dtype": ["fp16", "bf16"]}),
    )

    def check_shapes(self) -> None:
        super().check_shapes()
        require_even_shares(self.x1.shape[0], self.ranks)

    def symbol(self, chip: str | None) -> str:
        return "aclnnMatmulReduceScatterV2" if chip == "910D" else self.name

    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        return {"output": ops.reduce_scatter(ops.matmul(x.x1, x.x2))}

    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        return {"output": kernels.npu_mm_reduce_scatter_base(x.x1, x.x2, group.hcom, group.size)}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        return listed_form(
            self, {"family": "reduce_scatter"}, [*tensors("x1", "x2", "bias"), *REDUCE, OUTPUT]
        )
