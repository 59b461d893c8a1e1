"""Rows as a user of the established tool would type them: every cell is text or a number."""

import openpyxl

NORM = "aclnnInplaceQuantMatmulAllReduceAddRmsNorm"
MX_GROUP = 4295032864


def named(name, shape, dtype, value_range="(0.5, 1)"):
    return {f"{name}_shape": shape, f"{name}_dtype": dtype, f"{name}_range": value_range}


def listed(shapes, dtypes, ranges="[(-1,1),(-1,1),(-1,1)]"):
    return named("input_tensor", shapes, str(dtypes.split()), ranges)


def _norm(shapes, dtypes, out, ranges="[(-1,1),(-1,1),(-1,1)]", **cells):
    return {
        **listed(shapes, dtypes, ranges),
        **named("residual", "[2,8,24]", out, "(-1,1)"),
        **named("gamma", "[24]", out),
        "epsilon": "1e-6",
        "is_inplace": 0,
        "is_bias": 1,
        "is_dequant_scale": 0,
        **dict.fromkeys(("is_antiquant_scale", "is_antiquant_offset", "is_group_size"), 0),
        **cells,
    }


def _even(shapes, dtypes, out, ranges="[(-1,1),(-1,1),(-1,1)]", **cells):
    switches = {"is_bias": 1, "x1_transpose": 0, "x2_transpose": 0}
    return {**listed(shapes, dtypes, ranges), "output_dtype": out, **switches, **cells}


def _scaled(modes, x1_scale, x2_scale, group_size=0):
    return {
        **named("x1_scale", *x1_scale),
        **named("x2_scale", *x2_scale, "(0.001, 0.01)"),
        "x1_quant_mode": modes[0],
        "x2_quant_mode": modes[1],
        "group_size": group_size,
    }


def _routed(weights, dtype, mode, columns, outputs, scales):
    shapes = f"[[64,96],{weights[0]},[4],[4],[{16 if outputs == 3 else 8},64],{weights[1]}]"
    is_mx = mode == 6
    scale_shapes = [[64, 2, 2], [2, 24, 2, 2], [16, 1, 2], [8, 1, 2], [1]] if is_mx else [[1]] * 5
    return {
        **listed(shapes, f"{dtype} {dtype} int64 int64 {dtype} {dtype}", str([(-2, 2)] * 6)),
        "output_tensor_shape": str([[64, 24], [16, 8], [64, 96]][:outputs]),
        "output_tensor_dtype": str(["fp16", "bf16", dtype][:outputs]),
        "input_scales_shape": str(scale_shapes[:scales]),
        "input_scales_dtype": str(["fp8_e8m0" if is_mx else "fp32"] * scales),
        "input_scales_range": str([(0.1, 1)] * scales),
        **dict.fromkeys(("trans_gmm_weight_flag", "trans_mm_weight_flag"), weights is _STORED_TRANSPOSED),
        "mm_out_flag": "true",
        "group_size": MX_GROUP * is_mx,
        **dict.fromkeys(columns.split(), mode),
    }


_STRAIGHT, _STORED_TRANSPOSED = ("[2,96,24]", "[64,8]"), ("[2,24,96]", "[8,64]")
_ROUTED = [
    (_STRAIGHT, "hif8", 1),
    (_STORED_TRANSPOSED, "fp8_e4m3fn", 6),
    (_STRAIGHT, "fp8_e5m2", 6),
    (_STORED_TRANSPOSED, "fp4_e2m1", 6),
]
_INTEGERS = "[(-100,100),(-100,100),(-10,10)]"
_GRID = {"world_size": 4, "ep_size": 2, "tp_size": 2, "is_bias": 1}
ROWS = {
    NORM: [
        _norm("[[16,64],[64,24],[24]]", "fp16 fp16 fp16", "fp16"),
        _norm("[[2,8,64],[24,64],[24]]", "bf16 bf16 bf16", "bf16", is_inplace="True"),
        *(
            _norm("[[16,64],[64,24],[24]]", "int8 int8 int32", out, _INTEGERS, is_dequant_scale=1)
            | named("dequant_scale", "[24]", scale, "(0.0001, 0.001)")
            | {"is_inplace": in_place}
            for out, scale, in_place in (("fp16", "fp32", 1), ("bf16", "bf16", 0))
        ),
        _norm("[[16,64],[64,24],[24]]", "fp16 int8 fp16", "fp16", "[(-1,1),(-100,100),(-1,1)]")
        | named("antiquant_scale", "[1,24]", "fp16", "(0.001, 0.01)")
        | {"is_antiquant_scale": 1},
        _norm("[[16,64],[24,64],[24]]", "bf16 int8 bf16", "bf16", "[(-1,1),(-100,100),(-1,1)]")
        | named("antiquant_scale", "[24,2]", "bf16", "(0.001, 0.01)")
        | named("antiquant_offset", "[24,2]", "bf16", "(-4, 4)")
        | dict.fromkeys(("is_antiquant_scale", "is_antiquant_offset", "is_group_size", "is_inplace"), 1)
        | {"antiquant_group_size": 32},
    ],
    "aclnnBatchMatMulReduceScatterAlltoAll": [
        listed("[[2,12,32],[2,32,48],[2,1,24]]", "fp16 fp16 fp16") | _GRID | {"shard_type": 0, "is_trans": 0},
        listed("[[2,12,32],[2,32,48],[2,48]]", "bf16 bf16 fp32") | _GRID | {"shard_type": 1, "is_trans": 1},
    ],
    "aclnnMatmulAlltoAll": [
        _even("[[16,64],[64,24],[24]]", "fp16 fp16 fp16", "fp16"),
        _even("[[16,64],[24,64],[24]]", "bf16 bf16 fp32", "bf16", x2_transpose="True"),
    ],
    "aclnnAlltoAllMatmul": [
        _even("[[16,32],[64,24],[24]]", "fp16 fp16 fp16", "fp16", alltoall_out_flag=1),
        _even("[[16,32],[24,64],[24]]", "bf16 bf16 fp32", "bf16", alltoall_out_flag=0, x2_transpose=1),
    ],
    "aclnnQuantMatmulAlltoAll": [
        _even("[[16,64],[64,24],[24]]", "int8 int8 bf16", "bf16", _INTEGERS)
        | _scaled((3, 2), ("[16]", "fp32"), ("[24]", "fp32")),
        _even("[[16,64],[64,24],[24]]", "fp8_e4m3fn fp8_e5m2 fp32", "fp32")
        | _scaled((3, 2), ("[16]", "fp32"), ("[24]", "fp32")),
        _even("[[16,128],[24,128],[24]]", "fp4_e2m1 fp4_e2m1 fp32", "fp16", x2_transpose=1)
        | _scaled((6, 6), ("[16,2,2]", "fp8_e8m0"), ("[24,2,2]", "fp8_e8m0"), MX_GROUP),
    ],
    "aclnnAlltoAllQuantMatmul": [
        _even("[[16,32],[64,24],[24]]", "bf16 int8 fp32", "bf16", "[(-1,1),(-100,100),(-1,1)]")
        | _scaled((7, 2), ("[64]", "bf16"), ("[24]", "fp32"))
        | {"is_x1_scale": 1, "x1_quant_dtype": 2, "alltoall_out_flag": 1},
        _even("[[16,32],[64,24],[24]]", "int4 int4 fp16", "fp16", "[(-8,7),(-8,7),(-1,1)]")
        | _scaled((3, 2), ("[16]", "fp32"), ("[24]", "fp32"))
        | {"is_x1_scale": 1, "x1_quant_dtype": 2, "alltoall_out_flag": 1},
        _even("[[16,32],[24,64],[24]]", "fp16 fp8_e4m3fn fp32", "fp32", x2_transpose=1)
        | _scaled((7, 2), ("[8]", "fp32"), ("[24]", "fp32"))
        | {"is_x1_scale": 0, "x1_quant_dtype": 35, "alltoall_out_flag": 0},
        _even("[[16,64],[24,128],[24]]", "fp8_e5m2 fp8_e4m3fn fp32", "bf16", x2_transpose=1)
        | _scaled((6, 6), ("[16,1,2]", "fp8_e8m0"), ("[24,2,2]", "fp8_e8m0"), MX_GROUP)
        | {"is_x1_scale": 1, "x1_quant_dtype": 36, "alltoall_out_flag": 1},
    ],
    "aclnnAlltoAllvQuantGroupedMatMul": [
        _routed(*each, "gmmx_quant_mode gmm_weight_quant_mode mmx_quant_mode mm_weight_quant_mode", 3, 4)
        | {"permute_out_flag": "true"}
        for each in _ROUTED
    ],
    "aclnnQuantGroupedMatMulAlltoAllv": [
        _routed(*each, "gmmx_quant_mode gmmweight_quant_mode mm_quant_mode mmweight_quant_mode", 2, 5)
        | {"comm_quant_mode": 0}
        for each in _ROUTED
    ],
}


def numbered(op):
    return [
        {"case_name": f"{op}_{number}", "world_size": 2, "seed": number, **row}
        for number, row in enumerate(ROWS[op], 1)
    ]


def write(path, rows):
    book, headers = openpyxl.Workbook(), list({name: None for row in rows for name in row})
    book.active.title = "level0"
    for line in (headers, *([row.get(name) for name in headers] for row in rows)):
        book.active.append(line)
    path.parent.mkdir(exist_ok=True)
    book.save(path)
