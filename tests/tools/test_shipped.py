import fnmatch
import re
from collections import Counter
from math import prod

import openpyxl
import pytest

from mc2_harness.cases.case import Case
from mc2_harness.cases.values import DATA_KINDS
from mc2_harness.cases.workbook import read_rows
from mc2_harness.cases.writer import write_workbook
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.loading import CANN_DEFECTS
from mc2_harness.op_interface.placement import placed
from mc2_harness.op_interface.tracing import traits_of
from mc2_harness.results.store import load_run
from mc2_harness.results.waiver_file import read_waivers
from mc2_harness.tools.catalogue.page import manual_page
from mc2_harness.tools.generate.replacements import as_first_shipped
from mc2_harness.tools.generate.scope import Scope
from mc2_harness.tools.generate.shipped import FOLDERS, sheets_of, shipped_workbooks
from tests.tool import ROOT, call, launch
from tests.tools.subjects import ALL_REDUCE, OPERATORS

REWRITE = "run script/write_workbooks.py"


@pytest.fixture(scope="module")
def shipped():
    return list(shipped_workbooks(OPERATORS, ROOT))


@pytest.mark.slow
def test_the_workbooks_are_up_to_date(shipped):
    assert [str(book.path) for book in shipped if not book.is_current()] == [], REWRITE
    assert {path for folder in FOLDERS for path in (ROOT / folder).glob("*.xlsx")} == {
        b.path for b in shipped
    }


def test_the_operators_page_is_up_to_date():
    assert (ROOT / "docs/operators.md").read_text("utf-8") == manual_page(OPERATORS), REWRITE


@pytest.mark.slow
def test_every_operator_has_enough_cases_on_each_sheet(shipped):
    for sheet in ("Sheet1", "models", "exception"):
        wanted = {op for op in OPERATORS.values() if op.models or sheet != "models"}
        assert {book.op for book in shipped if book.sheets[sheet]} == wanted
    for book in shipped:
        small = book.sheets["Sheet1"]
        assert len(small) >= (50 if book.op is ALL_REDUCE else 20), book.path
        assert {1, 2} <= {case.get("graph_type") for case in small}, book.path


@pytest.mark.slow
def test_every_value_of_every_option_is_on_some_first_sheet(shipped):
    for op in OPERATORS.values():
        cases = [case for book in shipped if book.op is op for case in book.sheets["Sheet1"]]
        seen = {item for case in cases for item in placed(op.from_row(Case.of(case)), 8).point().items()}
        missing = {(name, value) for name, values in op.options.items() for value in values} - seen
        assert not missing, (op.name, missing)


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.slow
def test_names_are_unique_in_a_folder(shipped, folder):
    books = [book for book in shipped if book.path.parent.name == folder]
    names = Counter(case["case_name"] for book in books for cases in book.sheets.values() for case in cases)
    assert [name for name, uses in names.items() if uses > 1] == []


@pytest.mark.slow
def test_each_folder_has_only_cases_that_one_of_its_chips_takes(shipped):
    for book in shipped:
        scope = Scope(chips=FOLDERS[book.path.parent.name])
        for case in (case for sheet in ("Sheet1", "models", "huge") for case in book.sheets[sheet]):
            assert scope.allows(placed(book.op.from_row(Case.of(case)), 8)), case["case_name"]


@pytest.mark.slow
def test_an_illegal_case_is_only_where_the_chips_refuse_it(shipped):
    names = {folder: set() for folder in FOLDERS}
    for book in shipped:
        names[book.path.parent.name] |= {case["case_name"] for case in book.sheets["exception"]}
    first, second = names.values()
    assert {"maa_transposed", "aam_transposed", "qmarv3_comm_scale_axes_differ"} <= first - second
    assert {"agmv2_k_below_256", "mrsv2_block_size_128", "qar_rows_do_not_divide"} <= second - first
    assert not {"agmv2_short_scale", "mrsv2_short_scale", "aagmm_33_experts"} & (first | second)


def test_a_new_limit_replaces_only_the_rows_that_break_it():
    op = OPERATORS["aclnnMatmulAlltoAll"]
    before, after = (sheets_of(each, ["910B"])["Sheet1"] for each in (as_first_shipped(op), op))
    assert any(cells["is_trans_b"] for cells in before)
    for old, new in zip(before, after, strict=True):
        assert not new["is_trans_b"] and new["seed"] == old["seed"] and (old["is_trans_b"] or new == old)


@pytest.mark.slow
def test_each_known_defect_is_waived_in_shipped_cases_of_its_chip(shipped):
    for waiver in read_waivers(CANN_DEFECTS).tables:
        [book] = [b for b in shipped if b.op.name == waiver.op and waiver.chip in FOLDERS[b.path.parent.name]]
        assert waiver.fault and fnmatch.filter(
            [case["case_name"] for case in book.sheets["Sheet1"]], waiver.case
        )


@pytest.mark.slow
def test_each_first_sheet_crosses_its_modes_with_each_kind_of_data(shipped):
    for book in shipped:
        seen = {kind: set() for kind in DATA_KINDS}
        for case in book.sheets["Sheet1"]:
            operator = placed(book.op.from_row(Case.of(case)), 8)
            point, options = operator.point(), book.op.options
            seen[operator.data] |= {(name, point[name]) for name in options if point[name] in options[name]}
        left_out = "batch", *class_extras_of(book.op).traffic_options
        modes = {(name, value) for name, value in seen["uniform"] if name not in left_out}
        # The int8 form of a row of zeros is not defined.
        seen["edges"] |= {("mode", "a8w8"), ("mode", "a8w4")} if book.op.name == "aclnnMegaMoe" else set()
        assert all(modes <= each for each in seen.values()), book.path


@pytest.mark.slow
def test_each_workbook_has_tall_cases_and_passes_2_to_the_31(shipped):
    # Dispatch takes at most 512 tokens a rank, and MegaMoe 4096.
    for book in (book for book in shipped if "Moe" not in book.op.name):
        names = [case["case_name"] for sheet in ("Sheet1", "huge") for case in book.sheets[sheet]]
        assert sum("_tall_" in name for name in names) >= 3, book.path
        [case] = [case for case in book.sheets["huge"] if "_huge_output_" in case["case_name"]]
        # A 910D takes a product of at most 2^31 elements, of which each of two ranks gets half.
        is_limited = "aclnnMatmulReduceScatter" in book.op.name and book.path.parent.name == "david_excel"
        elements = traits_of(book.op.from_row(Case.of(case))).workload.output_elements
        assert (2**28 if is_limited else 2**31) < elements < 2**33, book.path


@pytest.mark.parametrize(
    ("op", "name"),
    [("aclnnMatmulReduceScatterV2", "x1scale"), ("aclnnWeightQuantMatmulAllReduce", "x3")],
)
def test_an_input_with_a_value_for_each_row_is_in_a_case_of_2_to_the_16_rows(op, name):
    cases = (placed(OPERATORS[op].from_row(row), 2) for row in read_rows(ROOT / f"excel/{op}.xlsx", "Sheet1"))
    assert any(
        spec.name == name and prod(spec.shape[:2]) > 2**16 and "_tall_" in case.case_name
        for case in cases
        for spec in case.inputs(0)
    )


@pytest.mark.slow
def test_they_have_no_error(capsys):
    status, output = call(capsys, "check", *(ROOT / folder for folder in FOLDERS))
    assert status == 0, output


@pytest.mark.slow
def test_every_first_sheet_passes(shipped, tmp_path):
    """On 2 ranks, or as many as a row needs. A row that both folders have runs once."""
    count = 0
    for name, op in OPERATORS.items():
        rows = [row for book in shipped if book.op is op for row in read_rows(book.path, "Sheet1")]
        cases = [
            row.cells | {"case_name": f"{index}_{row.name}", "world_size": placed(op.from_row(row), 2).ranks}
            for index, row in enumerate({row.fingerprint: row for row in rows}.values())
        ]
        write_workbook(tmp_path / f"{name}.xlsx", {"Sheet1": cases}, op)
        count += len(cases)
    status, output = launch(tmp_path, "--xlsx", tmp_path, "--device", "cpu").status_and_output
    records = load_run("latest", tmp_path).records
    assert [(record.case_name, record.message) for record in records if record.status != "PASS"] == []
    assert (status, len(records)) == (0, count), output[-3000:]


@pytest.mark.slow
def test_init_keeps_an_edited_workbook_until_forced(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mc2_harness.op_interface.loading._shipped_classes", lambda: [ALL_REDUCE])
    path = tmp_path / "excel/aclnnMatmulAllReduce.xlsx"
    assert call(capsys, "init", tmp_path)[1].endswith("3 written\n")
    assert call(capsys, "init", tmp_path) == (0, "3 up to date\n")
    assert (tmp_path / "cann_defects.toml").read_bytes() == CANN_DEFECTS.read_bytes()
    book = openpyxl.load_workbook(path)
    book["models"]["A2"] = "mine"
    book.save(path)
    assert f"kept {path}" in call(capsys, "init", tmp_path)[1]
    assert read_rows(path, "models")[0].name == "mine"
    assert f"wrote {path}" in call(capsys, "init", tmp_path, "--force")[1]
    assert read_rows(path, "models")[0].name != "mine"


def test_ops_lists_operators_and_columns(capsys):
    assert [line.split()[0] for line in call(capsys, "ops")[1].splitlines()] == list(OPERATORS)
    status, output = call(capsys, "ops", "aclnnAllGatherMatmul")
    assert (
        status == 0
        and "k 256 to 65534" in output
        and "gather_output  " in output
        and "910C on 2, 4" in output
        and "npu_all_gather_base_mm(input, x2, hcom, world_size, *, bias=None" in output
    )
    assert call(capsys, "ops", "nothing")[0] == 2


@pytest.mark.slow
def test_the_case_that_established_commands_run_alone_has_finite_inputs():
    thirds = [case for path in ROOT.glob("*excel/*.xlsx") for case in read_rows(path, None, 3, 3)]
    assert thirds and not [case.name for case in thirds if re.search(r"\b(nan|inf)\b", str(case.cells))]
