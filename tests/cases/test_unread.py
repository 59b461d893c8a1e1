"""Nothing that the user gave is left out in silence, and workbooks with notes still run."""

import datetime
import re
import zipfile

import openpyxl
import pandas as pd
import pytest

from mc2_harness.cases.workbook import read_rows, read_sheet
from tests.cases.books import save
from tests.tool import ROOT, call, launch, statuses

BOOK = "aclnnMatmulAllReduce.xlsx"
HEADER = ["case_name", "input_tensor_shape", "input_tensor_dtype", "input_tensor_range"]
TENSORS = ["[[8,256],[256,8],[8]]", "[fp16,fp16,fp16]", "[(-1,1)]*3"]


def table(header, first=0, second=1):
    return [[*HEADER, header], ["a", *TENSORS, first], ["b", *TENSORS, second]]


def write(folder, lines, merged=(), name=BOOK):
    """With one sheet, level0."""
    path = save(folder, lines, merged, name)
    book = openpyxl.load_workbook(path)
    del book["notes"]
    book.save(path)
    return path


@pytest.fixture
def check(tmp_path, capsys):
    def run(lines=None, merged=()):
        if lines:
            write(tmp_path, lines, merged)
        status, output = call(capsys, "check", tmp_path)
        found = [re.findall(f"^{kind}: (.*)", output, re.M) for kind in ("error", "warning")]
        assert bool(status) == bool(found[0])
        return found

    return run


@pytest.mark.parametrize(
    "header",
    [
        *["is_bias (0/1)", "is_bias\n0 or 1", "(optional) is_bias", "is_bias*", "is_bias: on?", "isBias"],
        *["is_bias（是否加偏置）", "是否加偏置is_bias", "Смещение / IS BIAS", "is_bias (note: 1 is on)"],
        *[
            "is_bias.1",
            "add_bias",
            "bias",
            "has bias?",
            "bias_flag",
            "is_bais",
            "bais",
            "is_bia",
            "是否加偏置",
        ],
    ],
)
def test_a_header_that_is_nearly_a_column_is_refused_where_the_case_would_change(check, header):
    [error], [warning] = check(table(header))
    assert re.match(f"{BOOK}, level0!E3 .* Rename it to is_bias,", error)
    assert warning.endswith("Is it meant to be is_bias?")


@pytest.mark.parametrize(
    ("header", "cell", "column"),
    [
        ("transpose_b", "yes", "is_trans_b"),
        ("transB", 1, "is_trans_b"),
        ("is_trans", True, "is_trans_b"),
        ("word_size", 4, "world_size"),
        ("random seed", 7, "seed"),
        ("expected_error", "K", "expect_error"),
        ("is_bias (0/1)", "有", "is_bias"),
        ("add_bias", "=1+0", "is_bias"),
    ],
)
def test_other_columns_and_values(check, header, cell, column):
    [error], _ = check(table(header, None, cell))
    assert f"Rename it to {column}," in error


def test_a_noted_header_beside_the_empty_column(check):
    lines = [
        [*line, extra] for line, extra in zip(table("is_bias (new)"), ["is_bias", None, None], strict=True)
    ]
    assert len(check(lines)[0]) == 1


def test_a_note_in_the_lower_row_of_a_tall_header(check):
    header, *rows = table("is_bias")
    [error], _ = check([header, [*[None] * 4, "0/1"], *rows], [f"{x}1:{x}2" for x in "ABCD"])
    assert "Rename it to is_bias," in error


@pytest.mark.parametrize("header", [None, " ", "-"])
def test_a_setting_under_an_empty_header(check, header):
    [error], [warning] = check(table(header))
    assert re.search("row 3: found 1 in column E, which has no header.*is_bias", error)
    assert warning.endswith("have no name, so their cells are not read: E")


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        *[("xfail", 1), ("skip", 1), ("enable", 0), ("outlier_values", "[1e4]"), ("备注", "慢"), ("M", 8)],
        *[("speed", 120), ("dp_size", 2), ("expected", "PASS"), ("is_bias_note", "why"), ("bias", "[8]")],
        *[("is_x3", 1), ("soc", "910B"), ("mix", 1), ("scene", "npu"), ("case_type", 2)],
        *[("seconds (npu on cpu)", 3), ("output_tensor_shape", "[8,8]"), ("result", "=A1")],
        *[(None, "ask first"), (None, 37), (datetime.date(2025, 1, 8), 1)],
    ],
)
def test_other_columns_get_a_warning_and_their_rows_run(check, header, cell):
    errors, [warning] = check(table(header, None, cell))
    assert not errors
    assert (header.lower().split()[0] if isinstance(header, str) else ": E") in warning


@pytest.mark.parametrize(("header", "cell"), [("golden_type", 1), ("save_rank", 1), ("remark", None)])
def test_idle_and_empty_columns_get_no_message(check, header, cell):
    assert check(table(header, cell, cell)) == [[], []]


def frame(*cells):
    header, *rows = table("is_bias", *cells)
    return pd.DataFrame(rows, columns=header)


def test_the_row_numbers_of_pandas_are_no_setting(check, tmp_path):
    frame().to_excel(tmp_path / BOOK)
    errors, [warning] = check()
    assert not errors
    assert warning.endswith(": A")


@pytest.mark.parametrize("engine", ["xlsxwriter", "openpyxl"])
def test_a_formula_that_pandas_saved_is_not_read_as_0(check, tmp_path, engine):
    frame(0, "=2-1").to_excel(tmp_path / BOOK, index=False, engine=engine)
    [error], _ = check()
    assert "Sheet1!E3 (is_bias): found a formula that was never calculated" in error


def test_a_formula_whose_value_was_given_is_read(tmp_path):
    with pd.ExcelWriter(tmp_path / BOOK, engine="xlsxwriter") as writer:
        frame().to_excel(writer, index=False)
        writer.sheets["Sheet1"].write_formula("E2", "=2-1", None, 1)
    assert read_rows(tmp_path / BOOK, None)[0].cells["is_bias"] == 1


def test_an_array_formula_is_uncalculated_in_all_its_cells(check, tmp_path):
    with pd.ExcelWriter(tmp_path / BOOK, engine="xlsxwriter") as writer:
        frame().to_excel(writer, index=False)
        writer.sheets["Sheet1"].write_array_formula("E2:E3", "{=LEN(A2:A3)}")
    assert len(check()[0]) == 2


def test_a_calculated_0_is_read(tmp_path):
    with pd.ExcelWriter(tmp_path / BOOK, engine="xlsxwriter") as writer:
        frame("=1-1", 1).to_excel(writer, index=False)
        writer.book.calc_on_load = False
    assert read_rows(tmp_path / BOOK, None)[0].cells["is_bias"] == 0


def write_sheets(path, states):
    book = openpyxl.Workbook()
    book.active.title = "empty"
    for place, (title, state) in enumerate(states.items()):
        sheet = book.create_sheet(title, place)
        sheet.sheet_state = state
        for line in ([*HEADER, "is_bias"], [f"in_{title}", *TENSORS, 1]):
            sheet.append(line)
    book.active = len(states)
    book.save(path)
    return path


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_the_first_visible_sheet_runs_and_the_others_are_named(tmp_path, check, state):
    path = write_sheets(
        tmp_path / BOOK, {"old": state, "new": "visible", "more": "visible", "models": "visible"}
    )
    sheet = read_sheet(path, None)
    assert [case.name for case in sheet.cases] == ["in_new"]
    assert sheet.warnings == [
        f"{BOOK}: only new is read, and not old (hidden), more. --sheet chooses a sheet"
    ]
    assert read_sheet(path, "new").warnings == []
    assert read_sheet(path, "old").warnings == [f"{BOOK}, old is a hidden sheet"]
    assert f"{BOOK}, old is a hidden sheet" in check()[1]


def test_a_note_on_case_name_is_named(check):
    header, *rows = table("is_bias")
    _, [warning] = check([["case_name (用例名)", *header[1:]], *rows])
    assert "A1 reads 'case_name (用例名)'" in warning


@pytest.mark.parametrize(
    "name", ["aclnnAllGatherMatmul.xls", "aclnnallgathermatmul (1).CSV", "EngramFetch.ods"]
)
@pytest.mark.slow
def test_an_operators_cases_in_another_format_are_an_error(check, tmp_path, capsys, name):
    (tmp_path / name).write_text("case_name\n")
    [error], _ = check(table("is_bias"))
    assert name in error
    (tmp_path / "suite.toml").write_text('[[910B.sweeps]]\nworkbooks = ["."]\nsheets = ["level0"]')
    assert call(capsys, "plan", tmp_path / "suite.toml") == (2, f"error: {error}\n")
    assert launch(tmp_path, "--xlsx", tmp_path, "--device", "cpu").status_and_output == (
        2,
        f"error: {error}\n",
    )


def test_a_sweep_and_a_suite_say_what_check_says(tmp_path, capsys):
    books = tmp_path / "books"
    (books / "older").mkdir(parents=True)
    for name in ("aclnnMatmulAllReduce.ods", "aclnnAllGatherMatmul_result.csv", f"~${BOOK}", ".DS_Store"):
        (books / name).touch()
    write(books, [[*line, "skip" if line[0] == "case_name" else 1] for line in table("is_bias (0/1)")])
    write(books, [HEADER], name="aclnnAllGatherMatmul.xlsx")
    (tmp_path / "suite.toml").write_text('[[910B.sweeps]]\nworkbooks = ["books"]\nsheets = ["level0"]')
    swept = launch(tmp_path, "--xlsx", books, "--device", "cpu", "--world_size", 2)
    assert (swept.status, statuses(swept.records)) == (1, {"a": "PASS", "b": "ERROR"})
    outputs = [
        swept.output,
        call(capsys, "check", books)[1],
        call(capsys, "plan", tmp_path / "suite.toml")[1],
    ]
    for output in outputs:
        text = output.replace(f"{books}/", "")
        assert "and not aclnnAllGatherMatmul_result.csv, aclnnMatmulAllReduce.ods, older\n" in text
        assert "aclnnAllGatherMatmul.xlsx, level0 has no cases under its header" in text
        assert "Is it meant to be is_bias?" in text
        assert "does not read these columns: skip" in text


def test_no_shipped_name_looks_like_an_escape_to_libreoffice():
    for path in ROOT.glob("*excel/*.xlsx"):
        with zipfile.ZipFile(path) as archive:
            cells = b"".join(archive.read(part) for part in archive.namelist() if part.endswith(".xml"))
        assert not re.search(rb"_x[0-9a-fA-F]{1,4}_", cells), path
