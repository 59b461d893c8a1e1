import math
import shutil
import subprocess

import openpyxl
import pytest

from mc2_harness.cases.case import Case
from mc2_harness.cases.workbook import read_rows
from mc2_harness.cases.writer import write_workbook
from mc2_harness.errors import InputError
from tests.cases.books import Matmul

CASE = {
    "case_name": "plain",
    "seed": 2**60 + 1,
    "input_tensor_shape": [[4, 512], (512,)],
    "input_tensor_dtype": ["fp16", "bf16"],
    "input_tensor_range": [(-0.1, 0.1 + 0.2), (math.inf, -math.inf)],
    "is_trans_b": True,
    "remark": "not a column of the operator",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "excel" / "aclnnMatmul.xlsx"


def test_cases_read_back_the_same(path):
    write_workbook(path, {"Sheet1": [], "models": [CASE]}, Matmul)
    (row,) = read_rows(path, "models")
    assert Matmul.from_row(row) == Matmul(**CASE)
    assert row.fingerprint == Case.of(CASE).fingerprint
    assert read_rows(path, None) == []


def test_text_stays_text(path):
    names = [
        "=1+1",
        "+1",
        "-1",
        "@a",
        "007",
        "1_2",
        "m_x1024_k",
        "bias_x3_x3_m",
        "a_x000D_b",
        "a_x005F_b",
        "用例",
    ]
    write_workbook(path, {"Sheet1": [CASE | {"case_name": name} for name in names]}, Matmul)
    assert [row.name for row in read_rows(path, None)] == names
    assert {cell.data_type for cell in openpyxl.load_workbook(path).active["A"]} == {"s"}


@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
@pytest.mark.slow
@pytest.mark.slow
def test_libreoffice_keeps_names_that_look_like_escapes(path, tmp_path):
    names = ["bias_x3_m", "m_x1024_k"]
    write_workbook(path, {"Sheet1": [CASE | {"case_name": name} for name in names]}, Matmul)
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", "xlsx", "--outdir", tmp_path, path]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    assert [row.name for row in read_rows(tmp_path / path.name, None)] == names


def test_the_sheet_helps_whoever_edits_it(path):
    write_workbook(path, {"Sheet1": [CASE]}, Matmul)
    sheet = openpyxl.load_workbook(path).active
    header = {cell.value: cell for cell in sheet[1]}
    assert sheet.freeze_panes == "B2"
    assert header["input_tensor_shape"].comment.text == "Shapes of x1 and x2.\nRequired."
    assert sheet.column_dimensions[header["remark"].column_letter].width > len(CASE["remark"])
    assert "ep_size" not in header
    menus = sheet.data_validations.dataValidation
    assert [menu.formula1 for menu in menus if f"{header['outdtype'].column_letter}2" in menu] == [
        '"fp16,bf16"'
    ]


@pytest.mark.parametrize("name", ["bell\a", "x" * 10_001], ids=["control", "long"])
def test_text_that_no_cell_can_hold_is_refused(path, name):
    with pytest.raises(InputError, match="too long for a cell or holds a control character"):
        write_workbook(path, {"Sheet1": [{"case_name": name}]}, Matmul)
    assert not path.exists()


def test_a_path_that_cannot_be_written(tmp_path):
    with pytest.raises(InputError, match="cannot write"):
        write_workbook(tmp_path, {"Sheet1": [CASE]}, Matmul)
