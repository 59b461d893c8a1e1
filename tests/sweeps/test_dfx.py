import pytest

from mc2_harness.op_interface.points import example_cells
from mc2_harness.op_interface.space import Example
from op_class.registry import operators
from tests.sweeps.books import ALL_REDUCE, GATHER, KERNELS, book, case, deed
from tests.tool import launch, statuses

pytestmark = pytest.mark.slow

K_DIFFERS = {"input_tensor_shape": [[8, 256], [512, 16]]}
ILLEGAL = [
    (
        case("contradiction", **K_DIFFERS),
        "PASS",
        "x1 has k=256 but x2 has k=512 [161002] The operator refused",
    ),
    (case("accepted"), "FAIL", "the kernel accepted it on ranks 0-1"),
    (deed("refuse", "right_code", expect_error=161002), "PASS", "m is unlucky"),
    (deed("refuse", "right_text", expect_error="is  unlucky"), "PASS", "m is unlucky"),
    (deed("refuse", "wrong_code", expect_error=561002), "FAIL", "does not contain '561002'"),
    (deed("refuse", "part_of_a_code", expect_error=6100), "FAIL", "does not contain '6100'"),
    (deed("python_error"), "ERROR", "this error is not a refusal"),
    (deed("python_error", "expected_python_error", expect_error="KeyError"), "PASS", "a typo"),
    (deed("small_buffer", expect_error=161002), "ERROR", "raise HCCL_BUFFSIZE"),
    (deed("core_exception", expect_error=507015), "ERROR", "exception on an AI Core"),
    (deed("out_of_memory"), "ERROR", "out of memory"),
    (deed("segfault"), "CRASH", "rank 1 died of SIGSEGV"),
    (deed("refuse_alone"), "PASS", "m is unlucky"),
    (deed("refuse_beside_accept"), "FAIL", "accepted it on rank 0, though rank 1 refused"),
    (deed("refuse_beside_hang"), "TIMEOUT", "rank 0 hung"),
    (case("no_such_tensor", is_bias=True, expect_error="bias"), "ERROR", "bias is entry 3"),
    (case("bad_cell", input_tensor_dtype="fp17"), "ERROR", "fp17"),
]


@pytest.fixture(scope="module")
def illegal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dfx")
    path = book(folder, [row for row, _, _ in ILLEGAL], sheet="exception")
    return launch(folder, "--xlsx", path, "--scene", "one_hccl_dfx", "--world_size", 2, "--kernels", KERNELS)


@pytest.mark.parametrize(("row", "status", "words"), ILLEGAL, ids=[row["case_name"] for row, _, _ in ILLEGAL])
def test_an_illegal_row(illegal, row, status, words):
    record = illegal.records[row["case_name"]]
    assert record.status == status and words in record.message, record.message


def test_a_row_whose_output_has_no_size_still_reaches_the_kernel(tmp_path):
    cells = example_cells(operators()["EngramFetch"], Example("flat_table", {}))
    cells["input_tensor_shape"][0] = [37]
    path = book(tmp_path, [cells], "EngramFetch", "exception")
    [record] = launch(tmp_path, "--xlsx", path, "--scene", "dfx", "--world_size", 2).records.values()
    assert record.status == "PASS", record.message


@pytest.mark.parametrize(
    ("op", "point", "cells", "status"),
    [
        ("EngramFetch", {}, {"input_tensor_shape": [[37, 128], [4, 8]]}, "PASS"),
        ("aclnnGroupedMatMulAllReduce", {"k": 257}, {}, "ERROR"),
    ],
)
def test_an_illegal_shape_is_never_made_legal(tmp_path, op, point, cells, status):
    path = book(
        tmp_path, [example_cells(operators()[op], Example("illegal", point)) | cells], op, "exception"
    )
    [record] = launch(tmp_path, "--xlsx", path, "--scene", "dfx", "--world_size", 2).records.values()
    assert record.status == status, record.message


def test_a_graph_break_is_no_refusal(tmp_path):
    path = book(tmp_path, [deed("graph_break", expect_error="graph_break")])
    run = launch(tmp_path, "--xlsx", path, "--scene", "dfx_graph", "--world_size", 1, "--kernels", KERNELS)
    assert "did not reach the kernel" in run.records["graph_break"].message and run.status == 1


def test_waiting_ranks_are_released_and_named(illegal):
    assert illegal.records["refuse_alone"].notes == ["only rank 1 refused it, and left rank 0 waiting"]


def test_each_case_has_its_own_exception_in_the_csv_file(illegal):
    header, *rows = illegal.csv(f"dfx_{ALL_REDUCE}_result.csv")
    errors = {name: plog for name, plog, _ in rows}
    assert header == ["case_name", "plog_error", "device_error"] and len(rows) == len(ILLEGAL)
    assert "k=512" in errors["contradiction"] and "unlucky" in errors["right_code"] and not errors["accepted"]


@pytest.mark.parametrize("scene", ["dfx", "dfx_graph"])
@pytest.mark.slow
def test_on_other_sheets_only_expect_error_makes_a_row_illegal(tmp_path, scene):
    rows = [
        case("legal"),
        case("past_a_limit", k=128, expect_error="EZ1001"),
        case("accepted", expect_error="EZ1001"),
        case("refused_by_surprise", **K_DIFFERS),
    ]
    run = launch(tmp_path, "--xlsx", book(tmp_path, rows, GATHER), "--scene", scene, "--world_size", 2)
    assert list(statuses(run.records).values()) == ["PASS", "PASS", "FAIL", "ERROR"]
    assert "k must lie in [256, 65534], not be 128" in run.records["past_a_limit"].message
    assert "expect_error" in run.records["refused_by_surprise"].notes[0]
    assert run.status == 1
