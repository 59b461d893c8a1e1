"""Matmul, then all-reduce, in half precision."""

from typing import Any, ClassVar

from mc2_harness import Example, register
from mc2_harness.op_interface.space import Size
from op_class.all_reduce.base import AllReduceOp
from op_class.all_reduce.columns import (
    IsX3,
    X3Dtype,
    X3Range,
    X3Shape,
    x3_cells_for,
)
from op_class.common import BATCHES, HALF
from op_class.parts.model_layers import row_parallel
from op_class.parts.modes import OFF_ON
from op_class.parts.named_tensors import (
    TensorCells,
)

_SMALL = {"m": 33, "k": 257, "n": 129}


@register("aclnnMatmulAllReduce")
class MatmulAllReduce(AllReduceOp):
    """Sums x1 @ x2 + bias over the ranks. Every rank gets the sum."""

    # Established command lines run cases 1 to 50 of its workbook.
    fewest_shipped_cases = 50
    sizes: ClassVar = {"m": Size(0), "k": Size(0), "n": Size(0)}
    options: ClassVar = {"dtype": HALF, "transposed": OFF_ON, "bias": OFF_ON, "batch": BATCHES}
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


@register("aclnnMatmulAllReduceV2")
class MatmulAllReduceV2(AllReduceOp):
    """Sums x1 @ x2 + bias + x3 over the ranks. Without x3, torch_npu calls aclnnMatmulAllReduce instead."""

    c_tensors = ("x3",)
    sizes: ClassVar = MatmulAllReduce.sizes
    options: ClassVar = {**MatmulAllReduce.options, "x3": (True, False)}
    examples = (*MatmulAllReduce.examples, Example("large_x3", _SMALL, {"x3_range": (-1000, 1000)}))
    models = MatmulAllReduce.models
    illegal = (
        *MatmulAllReduce.illegal,
        Example("short_x3", _SMALL, {"x3_shape": [32, 129]}),
        Example("x3_dtype_differs", _SMALL, {"x3_dtype": "bf16"}),
    )

    is_x3: IsX3 = False
    x3_shape: X3Shape = None
    x3_dtype: X3Dtype = None
    x3_range: X3Range = (-1, 1)

    @property
    def x3_cells(self) -> TensorCells | None:
        return TensorCells.of(self, "x3") if self.is_x3 else None

    @classmethod
    def cells_for(cls, choices: dict[str, Any]) -> dict[str, object]:
        return super().cells_for(choices) | x3_cells_for(choices)
