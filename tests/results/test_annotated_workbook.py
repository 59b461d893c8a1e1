import pytest
from openpyxl import Workbook, load_workbook

from mc2_harness.cases.workbook import read_rows
from mc2_harness.cli.main import main
from mc2_harness.errors import InputError
from mc2_harness.results.record import Status
from mc2_harness.results.report.merge import merge
from mc2_harness.results.report.workbook import write_annotated_workbook
from mc2_harness.results.timing import Change
from tests.results.samples import record, stored_run, timing

TABLE = [["Nightly"], ["case_name", "k"], ["a", 1], [], ["b", 2], ["c", 3]]


def save(path, table=TABLE):
    book = Workbook()
    book.active.title = "Sheet1"
    for row in table:
        book.active.append(row)
    path.parent.mkdir(exist_ok=True)
    book.save(path)
    return path


def result(path, index, **fields):
    row = read_rows(path, None)[index]
    return record(
        row.origin.number, workbook=str(path), case_name=row.name, fingerprint=row.fingerprint, **fields
    )


def entries(out, *records):
    return merge([stored_run(out, records)]).entries


def test_results_stand_beside_their_rows(tmp_path):
    source, copy = save(tmp_path / "cases.xlsx"), tmp_path / "copy.xlsx"
    before = source.read_bytes()
    failed = result(
        source, 1, status=Status.FAIL, fault="bias", message="=1+1\x1b", timing=timing(valid=False)
    )
    stored_run(tmp_path, [result(source, 0, timing=timing(100, 150)), failed])
    assert main(["report", str(tmp_path), "--xlsx-out", str(copy)]) == 0
    sheet = load_workbook(copy)["Sheet1"]
    _, header, a, _, b, c = sheet.values
    assert header[:4] == ("case_name", "k", "status (npu on npu)", "fault (npu on npu)")
    assert a == ("a", 1, "PASS", None, None, 0, 100, 150, 1.5, 90, 0.9, "compute")
    assert b == ("b", 2, "FAIL", "bias", "=1+1\\x1b", 0, *[None] * 6)
    assert c == ("c", 3, *[None] * 10)
    assert sheet["E5"].data_type == "s"
    assert source.read_bytes() == before


def test_a_moved_row_keeps_its_result_and_an_edited_one_loses_it(tmp_path):
    source = save(tmp_path / "cases.xlsx")
    ran = entries(tmp_path, result(source, 0), result(source, 1))
    save(source, [["case_name", "k"], ["b", 2], ["a", 99]])
    [copy] = write_annotated_workbook(ran, tmp_path / "copy.xlsx")
    assert [row[2] for row in load_workbook(copy).active.values][1:] == ["PASS", "EDITED"]


def test_each_device_has_its_columns_and_a_failure_wins_within_them(tmp_path):
    source = save(tmp_path / "cases.xlsx")
    results = [{"status": Status.FAIL}, {"world_size": 4}, {"device": "cpu"}]
    runs = [stored_run(tmp_path, [result(source, 0, **fields)]) for fields in results]
    [copy] = write_annotated_workbook(merge(runs).entries, tmp_path / "copy.xlsx")
    _, header, a, *_ = load_workbook(copy).active.values
    row = dict(zip(header, a, strict=True))
    assert (row["status (npu on npu)"], row["status (npu on cpu)"]) == ("FAIL", "PASS")


def test_several_workbooks_go_into_a_folder(tmp_path):
    ran = entries(tmp_path, *(result(save(tmp_path / chip / "cases.xlsx"), 0) for chip in ("b", "d")))
    with pytest.raises(InputError, match="must be a folder"):
        write_annotated_workbook(ran, tmp_path / "copy.xlsx")
    write_annotated_workbook(ran, tmp_path / "copies")
    assert {path.name for path in (tmp_path / "copies").iterdir()} == {"cases.xlsx", "cases (2).xlsx"}


@pytest.mark.parametrize("destination", ["cases.xlsx", ".", "link.xlsx"])
def test_the_source_is_never_overwritten(tmp_path, destination):
    source = save(tmp_path / "cases.xlsx")
    (tmp_path / "link.xlsx").symlink_to(source)
    with pytest.raises(InputError, match="would overwrite"):
        write_annotated_workbook(entries(tmp_path, result(source, 0)), tmp_path / destination)


def test_a_workbook_that_is_gone_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot find .*gone\.xlsx"):
        write_annotated_workbook(entries(tmp_path, record(workbook="gone.xlsx")), tmp_path / "copy.xlsx")


def test_a_regression_does_not_read_as_a_pass(tmp_path):
    source, copy = save(tmp_path / "cases.xlsx"), tmp_path / "copy.xlsx"
    slower = timing(change=Change(verdict="slower", ratio=1.5))
    write_annotated_workbook(entries(tmp_path, result(source, 0, timing=slower)), copy)
    assert list(load_workbook(copy)["Sheet1"].values)[2][2:5] == ("SLOWER", None, "slower (+50.0%)")
