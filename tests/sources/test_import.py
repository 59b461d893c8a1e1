"""`mc2-test import`, on files that are written here."""

import csv
import json

import pytest

from mc2_harness.cases.workbook import read_rows
from mc2_harness.engine.planned import parse, place
from mc2_harness.op_interface.loading import load_operators
from tests.tool import call, launch

OPERATORS = load_operators()
COLUMNS = (
    "Type|Accelerator Core|Duration(us)|Input Shapes|Input Data Types|Output Shapes|Output Data Types|Name"
)
BF16, FP8, MX = "DT_BF16", "DT_FLOAT8_E4M3FN", "DT_FLOAT8_E8M0"


def task(kind, inputs, outputs="", time=10, core="MIX_AIC", name=None):
    """Tensors are written as `4,8 FLOAT16`, with semicolons between them."""
    cells = []
    for tensors in (inputs, outputs):
        pairs = [(*each.split(), "", "DT_UNDEFINED") for each in tensors.split(";")]
        cells += ['"' + ";".join(each[0] for each in pairs) + '"', ";".join(each[1] for each in pairs)]
    return [kind, core, time, *cells, name or kind]


def profile(folder, *tasks, name="kernel_details.csv", columns=COLUMNS):
    with (folder / name).open("w", newline="") as file:
        csv.writer(file).writerows([columns.split("|"), *tasks])
    return folder / name


@pytest.fixture
def imported(tmp_path, capsys):
    """The operators of the rows that the files give, by case name, and what was printed."""

    def run(*words, status=0):
        found, output = call(capsys, "import", *words, "--out", tmp_path / "books", "--csv")
        assert found == status, output
        rows = [row for path in sorted(tmp_path.glob("books/*")) for row in read_rows(path, None)]
        assert not rows or call(capsys, "check", tmp_path / "books")[0] == 0
        return {row.name: place(parse(OPERATORS[row.op], row), 64).operator for row in rows}, output

    return run


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "op", "expected"),
    [
        (
            "MatmulAllReduce",
            f"2,3,64 {BF16};32,64 {BF16};32 {BF16}",
            "",
            "MatmulAllReduce",
            {"batch": 2, "n": 32, "bias": True, "transposed": True, "ranks": 4},
        ),
        (
            "MatmulAllReduce",
            "8,64 FLOAT16;64,32 FLOAT16;8,32 FLOAT16",
            "",
            "MatmulAllReduceV2",
            {"x3": True, "bias": False},
        ),
        (
            "MatmulAllReduce",
            "8,64 INT8;64,32 INT8;;;;;32 FLOAT;8 FLOAT;;",
            "",
            "QuantMatmulAllReduceV2",
            {"mode": "int8_fp32_pertoken"},
        ),
        (
            "MatmulAllReduce",
            f"8,64 INT8;64,32 INT8;32 {BF16}",
            "",
            "QuantMatmulAllReduce",
            {"mode": "int8_bf16"},
        ),
        (
            "MatmulAllReduce",
            "8,256 FLOAT16;32,256 INT8;;;32,2 FLOAT16;32,2 FLOAT16",
            "",
            "WeightQuantMatmulAllReduce",
            {"mode": "int8_128_offset_transposed"},
        ),
        (
            "MatmulAllReduce",
            f"8,256 {FP8};256,128 {FP8};;;;;2,1 FLOAT;8,2 FLOAT",
            f"8,128 {BF16}",
            "QuantMatmulAllReduceV4",
            {"mode": "per_block_e4m3fn_bf16"},
        ),
        (
            "InplaceMatmulAllReduceAddRmsNorm",
            f"8,64 {BF16};64,32 {BF16};;1,8,32 {BF16};32 {BF16}",
            "",
            "MatmulAllReduceAddRmsNorm",
            {"in_place": True},
        ),
        (
            "AllGatherMatmul",
            f"8,256 {BF16};256,32 {BF16};",
            f"64,32 {BF16};0 {BF16}",
            "AllGatherMatmul",
            {"ranks": 8, "gather_output": False},
        ),
        (
            "MatmulReduceScatterV2",
            f"8,256 {FP8};32,256 {FP8};;8,4,2 {MX};32,4,2 {MX};",
            f"4,32 {BF16};",
            "MatmulReduceScatterV2",
            {"ranks": 2, "mode": "mx_e4m3fn_bf16_transposed"},
        ),
        (
            "AlltoAllMatmul",
            f"16,32 {BF16};256,24 INT8;24 FLOAT;;24 FLOAT",
            f"2,24 {BF16}",
            "AlltoAllQuantMatmul",
            {"ranks": 8, "mode": "bf16_int8"},
        ),
        (
            "MatmulAlltoAll",
            "16,32 INT8;32,24 INT8;24 FLOAT16;16 FLOAT;24 FLOAT",
            "32,12 FLOAT16",
            "QuantMatmulAlltoAll",
            {"ranks": 2, "out": "fp16"},
        ),
        (
            "GroupedMatMulAlltoAllv",
            f"40,32 {BF16};2,32,24 {BF16};;;;",
            "",
            "GroupedMatMulAlltoAllv",
            {"m": 160, "e": 2},
        ),
        (
            "QuantReduceScatter",
            "8,1024 INT8;8,8 FLOAT",
            "4,1024 FLOAT",
            "QuantReduceScatter",
            {"ranks": 2, "out": "fp32"},
        ),
        (
            "AlltoAllAllGatherBatchMatMul",
            f"4,3,16 {BF16};2,64,8 {BF16}",
            f"2,6,8 {BF16}",
            "AlltoAllAllGatherBatchMatMul",
            {"ranks": 8, "tp": 4, "shard_type": 0},
        ),
        (
            "BatchMatMulReduceScatterAlltoAll",
            f"2,12,16 {BF16};2,16,8 {BF16}",
            f"4,3,8 {BF16}",
            "BatchMatMulReduceScatterAlltoAll",
            {"tp": 2, "shard_type": 1},
        ),
        (
            "MoeDistributeDispatchV2",
            f"6,1024 {BF16};6,8 INT32;;6 BOOL",
            "384,1024 INT8;384 FLOAT;49152 INT32;4 INT64;64 INT32",
            "MoeDistributeDispatchV2",
            {"ranks": 16, "local_experts": 4, "quant": "int8", "batches": "masked_tokens"},
        ),
        (
            "MoeDistributeCombineV2",
            f"384,1024 {BF16};6,8 INT32;49152 INT32;128 INT32;6,8 FLOAT",
            "",
            "MoeDistributeCombineV2",
            {"ranks": 8, "local_experts": 16},
        ),
        (
            "GroupedMatMulAllReduce",
            f"10,16 {BF16};16,8 {BF16};16,8 {BF16};8 FLOAT;8 FLOAT;2 INT64",
            f"10,8 {BF16}",
            "GroupedMatMulAllReduce",
            {"groups": 2, "m": 5, "k": 64, "split_item": 3, "bias": True},
        ),
        (
            "MegaMoe",
            f"9 INT32;6,1024 {BF16};6,2 INT32;6,2 FLOAT;3,1024,1024 INT8;3,512,1024 INT8",
            "",
            "MegaMoe",
            {"e": 3, "intermediate": 512, "mode": "a8w8"},
        ),
    ],
)
def test_a_profiled_call_gives_its_row(tmp_path, imported, kind, inputs, outputs, op, expected):
    [operator] = imported(profile(tmp_path, task(kind, inputs, outputs)), "--world_size", 4)[0].values()
    point = {**operator.point(), "ranks": operator.ranks}
    assert (operator.name, {name: point[name] for name in expected}) == (f"aclnn{op}", expected)


def test_calls_are_counted_and_timed_over_the_ranks_and_the_rest_is_named(tmp_path, imported):
    inputs = "8,64 FLOAT16;64,64 FLOAT16"
    calls = [task("MatmulAllReduce", inputs, time=time) for time in (3e6, 20, 22, "N/A")]
    others = [
        task("MatmulAllReduce", inputs, time=900, core="AI_CPU"),
        task("hcom_allReduce_", "", core="HCCL"),
        task("MatMulV2", inputs),
        task("FutureAllGather", inputs),
        task("AllGatherMatmul", "8,64 FLOAT16;65,66 FLOAT16"),
    ]
    untyped = task("N/A", inputs, time=30, name="aclnnMatmulAllReduce_MatmulAllReduce_MatmulAllReduce")
    columns = "Op Name|Output Data Types|Output Shapes|Input Data Types|Input Shapes|"
    columns += "Task Duration(us)|Task Type|OP Type"
    files = (
        profile(tmp_path, *calls, *others),
        profile(tmp_path, untyped[::-1], name="op_summary_1.csv", columns=columns),
    )
    _, output = imported(*files)
    [row] = read_rows(tmp_path / "books/aclnnMatmulAllReduce.csv", None)
    assert [row.cells[name] for name in ("production_calls", "production_us", "world_size")] == [4, 30, None]
    for words in (
        "1 of 3 case(s)",
        "22.0 us",
        "square x2 is not",
        "NOT IMPORTED FutureAllGather",
        "axes is K=64",
    ):
        assert words in output
    assert "would be replaced" in imported(*files, status=2)[1]


def test_calls_that_give_one_row_are_added_up_and_their_outputs_are_compared(tmp_path, imported):
    inputs = "8,256 FLOAT16;256,32 FLOAT16"
    calls = [task("MatmulReduceScatter", f"{inputs};32 FLOAT16", "4,32 FLOAT16")] * 2
    calls += [
        task("MatmulReduceScatter", inputs, "4,99 FLOAT", time=500),
        task("MatmulAllReduce", "9,64 FLOAT16;64,8 FLOAT16", core="AI_CPU"),
    ]
    _, output = imported(profile(tmp_path, *calls))
    for words in (
        "3 call(s); 10.0 us",
        "dropped bias",
        "shape, [4, 99]",
        "dtype, fp32",
        "but not its kernel",
    ):
        assert words in output


@pytest.mark.slow
def test_a_timed_run_compares_with_production(tmp_path, imported):
    imported(
        profile(tmp_path, task("MatmulAllReduce", "8,64 FLOAT16;64,32 FLOAT16", time=12.5)), "--world_size", 2
    )
    run = launch(
        tmp_path, "--xlsx", "books", "--device", "cpu", "--scene", "performance", "--time-budget", 0.2
    )
    assert "in production it took 12.5 us, and here it takes" in run.stdout and not run.stderr


def written(folder, name, content):
    (folder / name).write_text(json.dumps(content))
    return folder / name


def sizes(operators, *names):
    return {name: tuple(map(operator.point().get, names)) for name, operator in operators.items()}


def test_a_dense_model(tmp_path, imported):
    config = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 64, "head_dim": 128}
    path = written(
        tmp_path, "m.json", {"text_config": config | {"num_key_value_heads": 4, "torch_dtype": "float16"}}
    )
    assert "needs --world_size" in imported(path, status=2)[1]
    found = sizes(imported(path, "--tp", 8)[0], "m", "k", "n", "dtype")
    assert len(found) == 12
    assert found["mar_m_attn_out_decode_tp8"] == (96, 1024, 4096, "fp16")
    assert found["mrs_m_mlp_down_prefill_tp8"] == (4096, 1536, 4096, "fp16")
    assert found["agm_m_qkv_decode_tp8"] == (12, 4096, 1280, "fp16")
    assert found["agm_m_mlp_up_prefill_tp8"] == (512, 4096, 3072, "fp16")


def test_a_model_with_experts_and_latent_attention(tmp_path, imported):
    config = {
        "hidden_size": 2048,
        "intermediate_size": 1001,
        "num_attention_heads": 16,
        "first_k_dense_replace": 1,
    }
    config |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    config |= {
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1024,
        "n_shared_experts": 2,
    }
    operators, output = imported(written(tmp_path, "m.json", config), "--tp", 2, "--ep", 4, "--tokens", 8, 64)
    assert "NOT IMPORTED m_mlp: its width of 1001" in output and "assumed bf16" in output
    assert sizes(operators, "k", "n")["agm_m_q_decode_tp2"] == (2048, 1536)
    assert sizes(operators, "bs", "local_experts", "k")["mddv2_m_experts_prefill_ep4"] == (16, 16, 6)
    assert sizes(operators, "m", "e", "n", "n2")["aagmm_m_experts_up_decode_ep4"] == (12, 16, 2048, 4096)
    assert sizes(operators, "m", "k")["gmmaa_m_experts_down_decode_ep4"] == (48, 1024)


def atk_case(number, name, **inputs):
    entries = [
        {"name": key, "type": "tensor", **dict(zip(("dtype", "shape", "range_values"), value, strict=True))}
        if isinstance(value, tuple)
        else {"name": key, "type": "attr", "range_values": value}
        for key, value in inputs.items()
    ]
    return {"id": number, "aclnn_name": name, "inputs": entries}


def test_atk_cases_follow_their_executors(tmp_path, imported):
    normal = {"name": "nd", "mean": [1], "std": [0.5]}
    plain = {"x1": ("fp16", [64, 20], normal), "x2": ("fp16", [12, 20], [0, 2]), "bias": ("fp16", [12], 3)}
    weight = plain | {"x2": ("int8", [20, 12], [-5, 5]), "antiquantScale": ("fp16", [12], [1, 2])}
    cases = [
        atk_case(0, "MatmulAllReduceV2", **plain, x3=("fp16", [8, 12], [-1, 1]), graph_type=2, newOption=7),
        atk_case(1, "MatmulAllReduceV2", **plain),
        atk_case(
            2,
            "WeightQuantMatmulAllReduce",
            **weight,
            antiquantOffset=weight["antiquantScale"],
            optional_input=[8],
        ),
        atk_case(3, "aclnnAllGatherMatmul", **plain),
        atk_case(4, "AlltoAllMatmul", x=plain["x1"], weight=("fp16", [40, 9], [0, 1]), transposeX2=True),
        atk_case(
            5, "MoeDistributeDispatchV2", x=("bf16", [3, 1024], [-1, 1]), topk=2, quantMode=2, test_options=6
        ),
        atk_case(6, "aclnnAdd", **plain),
        {"id": 7, "name": "MatmulAllReduce"},
    ]
    found, output = imported(written(tmp_path, "atk.json", cases), "--world_size", 4)
    first = found["marv2_atk_id0"]
    assert (first.x1.shape, first.is_trans_b, first.graph_type) == ((8, 20), True, 2)
    assert first.input_tensor_range == ((-0.5, 2.5), (0, 2), (3, 3))
    assert first.is_bias and not found["marv2_atk_id1"].is_bias
    assert found["wqmar_atk_id2"].is_antiquant_offset and not found["wqmar_atk_id2"].is_bias
    assert (found["agm_atk_id3"].x1.shape, found["aam_atk_id4"].ranks) == ((16, 20), 2)
    assert found["mddv2_atk_id5"].quant == "int8_smooth"
    for words in (
        "6 of 8",
        "dropped newOption=7",
        "normal distribution of x1",
        "dropped bias",
        "not a case of ATK",
    ):
        assert words in output


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "{", "neither a profile"),
        ("a.json", '{"hidden_size": "wide"}', "expected a whole number"),
        ("a.json", "[]", "0 of 0"),
        ("a.csv", "Component,Time\n", "no column Duration"),
        ("a.csv", "Name,Duration(us)\nAdd,1\n", "no call of an MC2 operator"),
        ("a.csv", "Name,Duration(us)\nMatmulAllReduce,1\n", "record it with ProfilerLevel.Level1"),
    ],
)
def test_a_file_that_gives_no_case_is_an_error(tmp_path, imported, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in imported(tmp_path / name, "--world_size", 2, status=2)[1]
