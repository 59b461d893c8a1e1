from junitparser import Error, Failure, JUnitXml, Skipped

from mc2_harness.results.junit import write_junit
from mc2_harness.results.record import Status
from tests.results.samples import OP, record, stored_run


def read_back(tmp_path, records):
    write_junit(stored_run(tmp_path, records), tmp_path / "ci/junit.xml")
    return JUnitXml.fromfile(str(tmp_path / "ci/junit.xml"))


def test_every_status_is_read_back(tmp_path):
    xml = read_back(tmp_path, [record(number, status) for number, status in enumerate(Status)])
    assert (xml.tests, xml.failures, xml.errors, xml.skipped) == (6, 1, 3, 1)
    results = [[type(result) for result in case.result] for suite in xml for case in suite]
    assert results == [[], [Failure], [Error], [Error], [Error], [Skipped]]


def test_a_failure_has_its_diagnosis_and_rerun_command(tmp_path):
    failed = record(1, Status.FAIL, fault="bias", message="bias added twice", ranks=[1], device="cpu")
    [[case]] = read_back(tmp_path, [failed])
    [failure] = case.result
    assert case.classname == f"{OP}.cpu.npu.Sheet1"
    assert (failure.type, failure.message) == ("bias", "bias added twice")
    assert failure.text == f"FAIL: bias: bias added twice\nranks: 1 of 2\nrerun: {failed.repro}"


def test_markup_and_control_characters_stay_text(tmp_path):
    name = "=<script>\"'&]]>用例"
    [[case]] = read_back(tmp_path, [record(1, Status.ERROR, case_name=name, message="\x1b[31m\0\ufffe\nred")])
    assert case.name == name
    assert case.result[0].message == "\\x1b[31m\\x00\\ufffe\nred"
