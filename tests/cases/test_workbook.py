import datetime
import io
import shutil
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

from mc2_harness.cases import xlsx
from mc2_harness.cases.case import Case
from mc2_harness.cases.columns import RowError
from mc2_harness.cases.workbook import NoHeaderError, find_workbooks, read_rows, sheet_names
from mc2_harness.errors import InputError
from tests.cases.books import FIRST, HEADER, SECOND, Matmul, cases, changed, edit_xml, save

SCRIPT = Path(__file__).parents[2] / "script" / "get_case_name.py"
TYPED = [
    "first ",
    "8.0",
    "【［4，512］，［64，2*256］】",
    "[FP16, torch.float16]",
    "[（-1，1）,_x000D_\n(0,5)]",
    "yes",
]


@pytest.fixture
def book(tmp_path):
    return save(tmp_path, [HEADER, FIRST, SECOND], name="clean.xlsx")


def test_a_clean_workbook(book):
    assert sheet_names(book) == ["level0", "notes"]
    assert cases(book)[1] == Matmul(
        case_name="first",
        world_size=8,
        input_tensor_shape=((4, 512), (64, 512)),
        input_tensor_dtype=("fp16", "fp16"),
        input_tensor_range=((-1, 1), (0, 5)),
        is_trans_b=True,
    )


@pytest.mark.parametrize(
    ("lines", "merged"),
    [
        pytest.param([["Nightly cases"], [], HEADER, FIRST, SECOND], ["A1:F1"], id="title"),
        pytest.param([[None, *line[::-1]] for line in (HEADER, FIRST, SECOND)], [], id="moved columns"),
        pytest.param(
            [[f" {name.title().replace('_', ' ')}\xa0" for name in HEADER], FIRST, SECOND], [], id="headers"
        ),
        pytest.param([HEADER, TYPED, changed(SECOND, is_trans_b=False)], [], id="typed by hand"),
        pytest.param([HEADER, FIRST, changed(SECOND, world_size=None)], ["B2:B3"], id="merged cells"),
        pytest.param([HEADER, [], FIRST, SECOND], [f"{x}1:{x}2" for x in "ABCDEF"], id="tall header"),
        pytest.param(
            [["shapes", *[None] * 4, HEADER[5]], HEADER[:5], FIRST, SECOND],
            ["A1:E1", "F1:F2"],
            id="two tiers",
        ),
        pytest.param(
            [[*HEADER, datetime.date(2025, 1, 8)], [*FIRST, "PASS"], SECOND], [], id="dated results"
        ),
        pytest.param([HEADER, FIRST, SECOND, [" "], HEADER, [*[None] * 7, "aside"]], [], id="leftovers"),
        pytest.param(
            [[*HEADER, "note", "note"], [*FIRST, "=A1", 1], [*SECOND, "#REF!"]], [], id="unread columns"
        ),
    ],
)
def test_a_workbook_as_people_keep_it_gives_the_same_cases(tmp_path, book, lines, merged):
    assert cases(save(tmp_path, lines, merged)) == cases(book)


def test_blank_rows_and_captions_keep_their_numbers(tmp_path):
    path = save(tmp_path, [["Title"], HEADER, FIRST, [], ["bf16 cases"], SECOND], ["A5:F5"])
    assert [(row.origin.number, row.name) for row in read_rows(path, "level0")] == [(1, "first"), (4, "第二")]
    assert [row.origin.number for row in read_rows(path, None, 2, 99)] == [4]
    assert (
        read_rows(path, None, 4, 4)[0].origin.locate("world_size")
        == "aclnnMatmul.xlsx, level0!B6 (world_size)"
    )
    with pytest.raises(InputError, match="case 2 is a blank row"):
        read_rows(path, None, 2, 2)


@pytest.mark.parametrize("order", [1, -1])
def test_a_name_whose_other_cells_are_merged_is_no_caption(tmp_path, order):
    lines = [["case_name", None, "seed"], ["a", None, 1], ["b"], ["c", None, 2]]
    path = save(tmp_path, lines, ["A3:B3", "C2:C3"][::order])
    assert [(row.name, row.cells["seed"]) for row in read_rows(path, None)] == [("a", 1), ("b", 1), ("c", 2)]


@pytest.mark.parametrize("header", ["#REF!", "=notes!A1"])
def test_a_header_that_cannot_be_read(tmp_path, header):
    with pytest.raises(InputError, match=r"level0!F1 \(a header\): found"):
        cases(save(tmp_path, [changed(HEADER, is_trans_b=header), FIRST]))


def test_a_text_formula_with_no_saved_value(book):
    edit_xml(book, '<c r="F2" t="n"><v>1</v>', '<c r="F2" t="str"><f>"1"</f>')
    with pytest.raises(RowError, match="never calculated"):
        cases(book)


def test_partly_bold_text_is_read_whole(book):
    edit_xml(book, "<t>first</t>", "<r><t>fi</t></r><r><rPr><b/></rPr><t>rst</t></r>")
    assert cases(book)[1].case_name == "first"


def test_a_wrong_declared_size_loses_no_case(book):
    edit_xml(book, 'ref="A1:F3"', 'ref="A1:A1"')
    assert list(cases(book)) == [1, 2]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"world_size": "=2*4"}, r"B3 \(world_size\): found a formula that was never calculated"),
        ({"is_trans_b": "#REF!"}, r"F3 \(is_trans_b\): found the spreadsheet error #REF!"),
        ({"world_size": datetime.date(2025, 1, 8)}, r"B3 \(world_size\): found the date"),
        ({"case_name": "first"}, r"A3 \(case_name\): found 'first', which A2 has too"),
        ({"input_tensor_shape": "[[2,3]"}, r"C3 \(input_tensor_shape\): found '\[\[2,3\]', expected"),
    ],
)
def test_a_bad_cell_costs_only_its_row(tmp_path, cells, message):
    good, bad = read_rows(save(tmp_path, [HEADER, FIRST, changed(SECOND, **cells)]), None)
    assert Matmul.from_row(good).case_name == "first"
    with pytest.raises(RowError, match=f"^aclnnMatmul.xlsx, level0!{message}"):
        Matmul.from_row(Case.model_validate_json(bad.model_dump_json()))


def test_a_duplicate_header(tmp_path):
    with pytest.raises(RowError, match=r"\(world_size\): found this header in both B1 and G1"):
        cases(save(tmp_path, [[*HEADER, "World Size"], [*FIRST, 4]]))


def test_a_second_table_is_not_read_under_the_first_header(tmp_path):
    path = save(tmp_path, [HEADER, FIRST, changed(HEADER, is_trans_b="is_bias"), SECOND])
    first, _, below = read_rows(path, None)
    assert Matmul.from_row(first).is_trans_b
    with pytest.raises(RowError, match="row 3 starts a table with another header"):
        Matmul.from_row(below)


@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
@pytest.mark.slow
@pytest.mark.slow
def test_formulas_saved_by_libreoffice(tmp_path, book):
    first = changed(FIRST, world_size="=2*4", input_tensor_shape='="[[4,"&2^9&"],[64,512]]"', is_trans_b=True)
    path = save(tmp_path, [HEADER, first, changed(SECOND, world_size="=B2", is_trans_b='=""')])
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", "xlsx", "--outdir", tmp_path / "saved", path]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    assert cases(tmp_path / "saved" / path.name) == cases(book)


def test_a_row_survives_json():
    row = Case(op="a", name="s", cells={"a": True, "b": 1, "c": 1.5, "d": "1", "e": None})
    assert repr(Case.model_validate_json(row.model_dump_json())) == repr(row)


def test_the_fingerprint_follows_content_only(tmp_path, book):
    moved = save(
        tmp_path,
        [["spare", *HEADER[::-1]], [None, *changed(SECOND, world_size=4)[::-1]], [None, *FIRST[::-1]]],
    )
    (first, second), (edited, same) = read_rows(book, None), read_rows(moved, None)
    assert first.fingerprint == same.fingerprint
    assert second.fingerprint != edited.fingerprint


def test_an_empty_cell_that_becomes_an_error_changes_the_fingerprint(tmp_path):
    books = (save(tmp_path, [HEADER, changed(FIRST, is_trans_b=cell)]) for cell in (None, "#REF!"))
    assert len({read_rows(path, None)[0].fingerprint for path in books}) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Level0"], "no sheet 'Level0'. Its sheets: level0, notes. Did you mean level0?"),
        ([None, 0, 1], "no case 0: its cases are 1 to 2"),
        ([None, 3, 3], "no case 3: its cases are 1 to 2"),
        ([None, 2, 1], "run backwards"),
    ],
)
def test_bad_selections(book, arguments, message):
    with pytest.raises(InputError, match=message):
        read_rows(book, *arguments)


def test_sheets_without_cases(tmp_path):
    path = save(tmp_path, [HEADER])
    assert read_rows(path, None) == []
    with pytest.raises(InputError, match="no cases under its header"):
        read_rows(path, None, 1, 1)
    with pytest.raises(NoHeaderError, match=r"notes has no header row.*sheets: level0, notes"):
        read_rows(path, "notes")


def test_unreadable_files(tmp_path, book):
    (tmp_path / "text.xlsx").write_text("case_name,seed\n")
    edit_xml(book, "</sheetData>", "")
    causes = {
        "absent.xlsx": "No such file",
        ".": "Is a directory",
        "text.xlsx": "format",
        book.name: "damaged",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_rows(tmp_path / name, None)


@pytest.mark.parametrize(("old", "new"), [('<row r="3"', '<row r="1"'), ('r="F3"', 'r="A3"')])
def test_rows_or_cells_out_of_order_are_not_left_out(book, old, new):
    edit_xml(book, old, new)
    with pytest.raises(InputError, match="damaged"):
        read_rows(book, None)


@pytest.mark.parametrize("changed_reader", [lambda file: None, lambda file, **options: io.BytesIO()])
def test_a_change_in_openpyxl_is_not_blamed_on_the_workbook(book, monkeypatch, changed_reader):
    monkeypatch.setattr(openpyxl, "load_workbook", changed_reader)
    with pytest.raises((TypeError, AttributeError)):
        read_rows(book, None)


def test_huge_merged_and_formatted_areas_cost_nothing(book):
    expected = cases(book)
    far = '<row r="1048576"><c r="XFD1048576" s="0"/></row></sheetData>'
    edit_xml(book, "</sheetData>", f'{far}<mergeCells><mergeCell ref="H9:XFD1048575"/></mergeCells>')
    assert cases(book) == expected


@pytest.mark.parametrize("limit", ["MAX_FILE_MB", "MAX_UNPACKED_MB", "MAX_ROWS"])
def test_file_limits(book, monkeypatch, limit):
    monkeypatch.setattr(xlsx, limit, 0)
    with pytest.raises(InputError, match="the limit of 0"):
        read_rows(book, None)


def test_too_many_columns(tmp_path):
    with pytest.raises(InputError, match="the limit of 256"):
        read_rows(save(tmp_path, [HEADER + [f"c{n}" for n in range(251)]]), None)


def test_folders_expand(tmp_path):
    with pytest.raises(InputError, match="holds no"):
        find_workbooks([tmp_path], {}.__contains__)
    for name in ["b.xlsx", "a.XLSX", "~$b.xlsx", "._b.xlsx", ".~lock.b.xlsx#", "c.csv", "d.csv"]:
        (tmp_path / name).touch()
    assert find_workbooks([Path("z.xlsx"), tmp_path], {"d"}.__contains__) == [
        Path("z.xlsx"),
        tmp_path / "a.XLSX",
        tmp_path / "b.xlsx",
        tmp_path / "d.csv",
    ]


@pytest.mark.slow
def test_get_case_name(book):
    def run(number):
        command = [sys.executable, SCRIPT, book.name, "level0", number]
        done = subprocess.run(command, cwd=book.parent, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    assert run("2") == (0, "第二\n", "")
    assert run("3") == (2, "", "error: clean.xlsx, level0 has no case 3: its cases are 1 to 2\n")
