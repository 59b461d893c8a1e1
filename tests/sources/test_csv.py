"""CSV files as workbooks."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mc2_harness.cases.workbook import read_rows, read_sheet, read_sheets
from mc2_harness.cases.writer import write_workbook
from mc2_harness.errors import InputError
from tests.cases.books import FIRST, HEADER, SECOND, Matmul, cases, save
from tests.tool import ROOT, call

ROW = dict(zip(HEADER, FIRST, strict=True))
TYPED = "case_name,input_tensor_shape,input_tensor_dtype,input_tensor_range,note\n"


def typed(folder, text):
    (path := folder / "aclnnMatmul.csv").write_text(text, "utf-8")
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
@pytest.mark.parametrize("separator", ",;\t")
def test_it_gives_the_cases_of_the_same_sheet_in_excel(tmp_path, encoding, separator):
    lines = [["标题, with; signs"], [name.replace("_", " ").title() for name in HEADER], FIRST, [], SECOND]
    with (path := tmp_path / "aclnnMatmul.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(lines)
    book = save(tmp_path, lines)
    assert cases(path) == cases(book) and cases(path)[3].case_name == "第二"
    assert [row.fingerprint for row in read_rows(path, None)] == [
        row.fingerprint for row in read_rows(book, None)
    ]


def test_lists_may_be_typed_without_quotes(tmp_path):
    [row] = cases(
        typed(tmp_path, TYPED + "007, [[4,512], [512,64]], [fp16,fp16], [(-1,1),(0,5)], new\n")
    ).values()
    assert (row.case_name, row.input_tensor_shape, row.input_tensor_range[1]) == (
        "007",
        ((4, 512), (512, 64)),
        (0, 5),
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('a,"[[1,2]]",fp16,"(0,1)",one,two\n', "A2 .case_name.: this row has 6 cells, and the header 5"),
        ('a,"[[1,2]]",fp16,"(0,1)","never closed\nb,1,fp16,,\n', "row 2: unexpected end of data"),
        ('a,"[[1,2]]",#REF!,"(0,1)",\n', "C2 .input_tensor_dtype.: found the spreadsheet error"),
    ],
)
def test_a_row_that_could_be_misread_is_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        cases(typed(tmp_path, TYPED + rows))


def test_other_bytes_are_refused(tmp_path):
    (path := tmp_path / "aclnnMatmul.csv").write_bytes(save(tmp_path, [HEADER]).read_bytes())
    with pytest.raises(InputError, match="it is not text"):
        read_rows(path, None)


@given(st.text("=+-@'\",;\t\n a1.第", min_size=1).filter(str.strip))
def test_any_text_comes_back_and_none_is_a_formula(tmp_path_factory, text):
    write_workbook(
        path := tmp_path_factory.getbasetemp() / "aclnnMatmul.csv", {"Sheet1": [ROW | {"note": text}]}, Matmul
    )
    assert str(read_rows(path, None)[0].cells["note"]) == text.strip()
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert not any(cell.startswith(tuple("=+-@")) for line in csv.reader(file) for cell in line)


def test_a_column_names_each_rows_sheet(tmp_path):
    sheets = {"Sheet1": [ROW], "exception": [ROW], "mine": [ROW], "huge": []}
    write_workbook(path := tmp_path / "aclnnMatmul.csv", sheets, Matmul)
    found = {
        name: [(row.origin.number, row.illegal) for row in each.cases]
        for name, each in read_sheets(path).items()
    }
    assert found == {"Sheet1": [(1, False)], "exception": [(2, True)], "mine": [(3, False)]}
    assert "only Sheet1 is read, and not mine" in read_sheet(path, None).warnings[0]
    assert read_rows(path, "huge") == []
    with pytest.raises(InputError, match="Did you mean mine"):
        read_rows(path, "mien")


@pytest.mark.slow
def test_init_and_generate_write_it_and_a_folder_gives_it(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    op = "aclnnMatmulReduceScatter"
    assert call(capsys, "init", "--csv", "--op", op)[0] == 0
    assert "3 up to date" in call(capsys, "init", "--csv", "--op", op)[1]
    for name, sheet in read_sheets(ROOT / f"excel/{op}.xlsx").items():
        written = read_rows(tmp_path / f"excel/{op}.csv", name)
        assert [row.fingerprint for row in sheet.cases] == [row.fingerprint for row in written]
    assert call(capsys, "generate", op, "--csv", "--count", 3)[0] == 0
    (tmp_path / f"{op}_result.csv").write_text("case_name\nx\n")
    status, output = call(capsys, "check", tmp_path)
    assert status == 0 and "3 case(s) checked: 0 error(s)" in output and f"{op}_result.csv" in output
