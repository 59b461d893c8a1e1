import openpyxl
import pytest

from mc2_harness.cases.writer import write_workbook
from mc2_harness.op_interface.points import example_cells
from mc2_harness.op_interface.space import Example
from tests.tool import call
from tests.tools.subjects import OPERATORS

OP = OPERATORS["aclnnMatmulReduceScatter"]
K_DIFFERS = {"input_tensor_shape": [[16, 256], [512, 8]]}


def case(label, cells=None, **point):
    return example_cells(OP, Example(label, point, cells))


@pytest.fixture
def check(tmp_path, capsys):
    def run(sheets, *flags):
        write_workbook(tmp_path / f"{OP.name}.xlsx", sheets, OP)
        status, output = call(capsys, "check", tmp_path, *flags)
        return status, output.replace(f"{OP.name}.xlsx, ", "").splitlines()

    return run


def test_errors_on_every_sheet_name_their_cells(check):
    status, lines = check(
        {"a": [case("good"), case("k", K_DIFFERS)], "b": [case("x", {"is_trans_b": "ture"})]}
    )
    assert status == 1
    assert lines[0].startswith("error: a!D3 (input_tensor_shape): x1 has K=256 but x2 has K=512")
    assert lines[1].startswith("error: b!G2 (is_trans_b): found 'ture'")
    assert lines[2:] == ["3 case(s) checked: 2 error(s), 0 warning(s)"]


def test_limits_and_typos_only_warn(check):
    cases = [case("short", {"graph_typ": 0}, k=128), case("three", ranks=3)]
    assert check({"Sheet1": cases[:1], "b": cases[1:]}) == (
        0,
        [
            "warning: Sheet1!H1 (graph_typ): this column is ignored. Is it meant to be graph_type?",
            "warning: Sheet1 row 2: outside CANN's documented limits: K=128 is outside 256 to 65534",
            *(
                f"warning: b row 2: aclnnMatmulReduceScatter is not documented for 3 ranks on {chip}"
                for chip in ("910B", "910C", "910D")
            ),
            "2 case(s) checked: 0 error(s), 5 warning(s)",
        ],
    )


def test_illegal_cases_only_need_to_parse(check):
    sheets = {"a": [case("k", K_DIFFERS | {"expect_error": "K"})], "exception": [case("k", K_DIFFERS)]}
    assert check(sheets) == (0, ["2 case(s) checked: 0 error(s), 0 warning(s)"])
    assert check({"exception": [case("k", {"input_tensor_shape": "[[1,"})]})[0] == 1


def test_the_chip_and_the_release_choose_the_limits(tmp_path, capsys):
    op = OPERATORS["aclnnAlltoAllvGroupedMatMul"]
    write_workbook(tmp_path / f"{op.name}.xlsx", {"a": [example_cells(op, Example("a", {"m": 64}))]}, op)
    assert "0 warning(s)" in call(capsys, "check", tmp_path, "--soc", "910C")[1]
    output = call(capsys, "check", tmp_path, "--soc", "910C", "--cann", "8.5.0")[1]
    assert "on 910C before CANN 9.0, each rank sends each rank 2 to 100 MB" in output
    assert "only for 950DT" in call(capsys, "check", tmp_path, "--soc", "950pr")[1]
    assert call(capsys, "check", tmp_path, "--cann", "latest")[0] == 2


def test_the_flags_say_what_to_check_against(check):
    sheets = {"a": [case("m4", m=4)]}
    assert (check(sheets)[0], check(sheets, "--world_size", 4)[0]) == (1, 0)
    assert (
        "not documented for 16 ranks on 910B" in check({"a": [case("wide", ranks=16)]}, "--soc", "910B")[1][0]
    )


def test_a_bad_file_does_not_hide_the_others(tmp_path, capsys):
    path = tmp_path / f"{OP.name}.xlsx"
    write_workbook(path, {"a": [case("good")]}, OP)
    book = openpyxl.load_workbook(path)
    book.create_sheet("notes")["A1"] = "ask before editing"
    book.save(path)
    (tmp_path / "aclnnAllGatherMatmul.xlsx").write_text("not a workbook")
    status, output = call(capsys, "check", tmp_path)
    assert status == 1 and "it is damaged" in output and "notes is left out" in output
    assert "1 case(s) checked: 1 error(s), 1 warning(s)" in output
    assert call(capsys, "check", tmp_path / "absent.xlsx")[0] == 2
