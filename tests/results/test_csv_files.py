import csv

import pytest

from mc2_harness.results.csv_files import CsvFiles
from mc2_harness.results.csv_rows import csv_line
from mc2_harness.results.record import DfxEvidence, Status
from mc2_harness.results.run_writer import RunWriter
from tests.results.samples import OP, info, record

RESULT = f"{OP}_result.csv"


def written(out, *records, cpu_apart=False, legacy_stems=None):
    with RunWriter.create(
        out, info(), CsvFiles(out, cpu_apart=cpu_apart, legacy_stems=legacy_stems or {})
    ) as run:
        for each in records:
            run.append(each)
    return {path.name: path.read_bytes().decode() for path in out.glob("*.csv")}


@pytest.mark.parametrize(
    ("status", "ranks", "verdicts"),
    [
        (Status.PASS, [], ("PASS", "PASS")),
        (Status.FAIL, [1], ("PASS", "FAIL")),
        (Status.FAIL, [], ("FAIL", "FAIL")),
        (Status.FAIL, [7], ("FAIL", "FAIL")),
        *((status, [1], ("FAIL", "FAIL")) for status in (Status.ERROR, Status.TIMEOUT, Status.CRASH)),
    ],
)
def test_one_verdict_per_rank(tmp_path, status, ranks, verdicts):
    assert written(tmp_path, record(1, status, ranks=ranks)) == {
        RESULT: "case_1,0,{}\ncase_1,1,{}\n".format(*verdicts),
        "case_name.csv": "case_1\r\n",
    }


@pytest.mark.parametrize(
    ("fields", "files"),
    [
        ({"status": Status.SKIP, "purpose": "determinism"}, set()),
        ({"scene": "one_hccl_cpu"}, {RESULT}),
        ({"scene": "graph"}, {RESULT, "case_name.csv"}),
        ({"scene": "aclnn", "purpose": "inputs"}, {"case_name.csv"}),
        ({"scene": "dfx", "purpose": "dfx"}, {f"dfx_{RESULT}"}),
    ],
)
def test_which_files_a_case_reaches(tmp_path, fields, files):
    assert set(written(tmp_path, record(**fields))) == files


def test_an_irregular_name_gets_the_same_rows(tmp_path):
    files = written(tmp_path, record(), legacy_stems={OP: "mar"})
    assert files["mar_result.csv"] == files[RESULT] == "case_1,0,PASS\ncase_1,1,PASS\n"


def test_cpu_results_are_kept_apart(tmp_path):
    on_cpu = record(1, device="cpu", purpose="determinism", same_on_all_ranks=True)
    refused = record(2, device="cpu", purpose="dfx")
    files = written(tmp_path, on_cpu, refused, record(3), cpu_apart=True, legacy_stems={OP: "mar"})
    assert {name for name, text in files.items() if "case_3" in text} == {
        RESULT,
        "mar_result.csv",
        "case_name.csv",
    }
    assert {name for name, text in files.items() if "case_1" in text or "case_2" in text} == {
        f"{OP}_cpu_result.csv",
        "mar_cpu_result.csv",
        f"{OP}_cpu_determin.csv",
        "md5_cpu_res.csv",
        f"dfx_{OP}_cpu_result.csv",
    }


def test_determinism_and_md5_rows(tmp_path):
    files = written(
        tmp_path,
        record(
            1,
            Status.FAIL,
            purpose="determinism",
            repeatable=[True, False],
            ranks=[1],
            same_on_all_ranks=False,
        ),
        record(2, Status.CRASH, purpose="determinism"),
    )
    assert (
        files[f"{OP}_determin.csv"]
        == "case_1,0,True\r\ncase_1,1,False\r\ncase_2,0,False\r\ncase_2,1,False\r\n"
    )
    assert files["md5_res.csv"] == "case_1,False\r\n"


def test_the_dfx_header_is_written_once_and_costs_no_row(tmp_path):
    refusal = DfxEvidence(
        exception="bad k, 3", plog_errors=["a.log:1:ERROR"], device_errors=["b.log:2:ERROR"]
    )
    written(tmp_path, record(1, purpose="dfx", refusal=refusal))
    assert written(tmp_path, record(2, Status.FAIL, purpose="dfx"))[f"dfx_{RESULT}"] == (
        'case_name,plog_error,device_error\r\ncase_1,"bad k, 3\na.log:1:ERROR",b.log:2:ERROR\r\ncase_2,,\r\n'
    )


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@A1", "\t=1", '用例,"a"', "a\r=1"])
def test_a_name_is_one_cell_and_no_formula(tmp_path, name):
    written(tmp_path, record(case_name=name))
    with (tmp_path / RESULT).open(newline="", encoding="utf-8") as file:
        assert next(csv.reader(file)) == [name if name[0].isalpha() else f"'{name}", "0", "PASS"]


def test_a_negative_number_stays_a_number():
    assert csv_line([-0.5, None]) == "-0.5,\r\n"


def test_an_operator_name_cannot_leave_the_folder(tmp_path):
    assert len(written(tmp_path / "out", record(op="../x"))) == 2
    assert not list(tmp_path.glob("*.csv"))
