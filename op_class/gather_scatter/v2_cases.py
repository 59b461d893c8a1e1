"""The modes and cases that AllGatherMatmulV2 and MatmulReduceScatterV2 share."""

from mc2_harness import Example
from op_class.parts.modes import Mode
from op_class.parts.quant_formats import (
    E4M3,
    E5M2,
)

HALF_MODES = (
    Mode.of(dtype="fp16"),
    Mode.of(dtype="bf16", bias=True),
    Mode.of(dtype="bf16", transposed=True),
    Mode.of(dtype="fp16", bias=True, transposed=True),
)
_E1M2 = Mode.of(dtype="fp4_e1m2", out="fp32", blocking="mx", bias=True, transposed=True)
FLOAT_MODES = (
    Mode.of(dtype=E4M3, out="fp16", per_tensor=True, bias=True),
    Mode.of(dtype=E5M2, out="bf16", per_tensor=True),
    Mode.of(dtype="hif8", out="fp32", per_tensor=True, bias=True, transposed=True),
    Mode.of(dtype=E4M3, dtype2=E5M2, out="fp16", per_tensor=True, transposed=True),
    Mode.of(dtype=E5M2, dtype2=E4M3, out="bf16", per_tensor=True, bias=True),
    Mode.of(dtype=E4M3, out="fp32", blocking="per_block"),
    Mode.of(dtype=E5M2, out="bf16", blocking="per_block", transposed=True),
    Mode.of(dtype="hif8", out="fp16", blocking="per_block"),
    Mode.of(dtype=E4M3, dtype2=E5M2, out="fp32", blocking="per_block", transposed=True),
    Mode.of(dtype=E5M2, dtype2=E4M3, out="bf16", blocking="per_block"),
    Mode.of(dtype=E4M3, out="fp16", blocking="mx", transposed=True),
    Mode.of(dtype=E5M2, out="bf16", blocking="mx", bias=True, transposed=True),
    Mode.of(dtype=E4M3, dtype2=E5M2, out="fp32", blocking="mx", transposed=True),
    Mode.of(dtype=E5M2, dtype2=E4M3, out="fp16", blocking="mx", bias=True, transposed=True),
    Mode.of(dtype="fp4_e2m1", out="bf16", blocking="mx", transposed=True),
)
MX = Mode.of(dtype=E4M3, out="bf16", blocking="mx", transposed=True)
PER_BLOCK = Mode.of(dtype=E4M3, out="bf16", blocking="per_block", transposed=True)
PER_TENSOR = Mode.of(dtype=E4M3, out="fp32", per_tensor=True, bias=True)
W8A8 = Mode.of(dtype="int8", out="bf16", scale="fp32", pertoken=True, transposed=True)
SMALL = {"m": 48, "k": 258, "n": 130}
EXAMPLES = (
    Example("inf_nan", SMALL, {"input_tensor_range": [("inf", "nan"), (-1, 1), (-1, 1)]}),
    Example("positive", SMALL | {"mode": PER_TENSOR}, {"input_tensor_range": [(0, 10)] * 3}),
    Example("mx_tail", SMALL | {"mode": MX, "k": 304}, {"group_size": -1}),
)
E1M2_INPUTS = Example("fp4_e1m2", SMALL | {"mode": _E1M2, "k": 256})
ILLEGAL = (
    Example("k_differs", SMALL, {"input_tensor_shape": [[48, 256], [512, 130], [130]]}),
    Example("dtypes_differ", SMALL, {"input_tensor_dtype": ["fp16", "bf16", "fp16"]}),
    # A scale that is too short is not refused on 910B and 910C: the kernel reads past its end.
    Example("fp16_scale", SMALL | {"mode": W8A8}, {"x2scale_dtype": "fp16"}),
    Example("per_block_bias", SMALL | {"mode": PER_BLOCK}, {"is_bias": True}),
    Example("short_mx_scale", SMALL | {"mode": MX}, {"x2scale_shape": [130, 4, 2]}),
)
