from pathlib import Path

import pytest
from junitparser import Error, Failure, JUnitXml, Skipped

from mc2_harness.cli.main import main
from mc2_harness.results.junit import junit_of_run
from mc2_harness.results.record import Status
from tests.results.samples import OP, record, stored_run, timing, writer


def reported(tmp_path, *words):
    assert main(["report", *map(str, words), "--junit", str(tmp_path / "ci/junit.xml")]) == 0
    return JUnitXml.fromfile(str(tmp_path / "ci/junit.xml"))


def read_back(tmp_path, records, **info):
    return reported(tmp_path, stored_run(tmp_path, records, **info).folder)


def messages(xml):
    return [result.message for suite in xml for case in suite for result in case.result]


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


def test_a_regression_is_a_failure(tmp_path):
    before, after = (stored_run(tmp_path, [record(1, timing=timing(us))]).folder for us in (100, 130))
    assert reported(tmp_path, after).failures == 0
    [[case]] = xml = reported(tmp_path, after, "--baseline", before)
    assert (xml.failures, case.result[0].type) == (1, "regression")
    assert case.result[0].text == f"regression: slower (+30.0%)\nrerun: {record(1).repro}"


def test_the_frozen_run_keeps_its_regression(tmp_path):
    xml = reported(tmp_path, Path(__file__).parent / "format_1")
    assert messages(xml) == [
        "slower (+25.0%): measured again",
        "non-finite",
        "Missing shard 1/2 of scene npu on npu 910B.",
    ]


def test_a_run_is_green_only_once_it_has_ended_well(tmp_path):
    path = tmp_path / "junit.xml"
    path.write_text("an earlier run's")
    with writer(tmp_path, shard=(0, 2)) as run:
        with pytest.raises(KeyboardInterrupt), junit_of_run(run.folder, path):
            assert JUnitXml.fromfile(str(path)).errors == 1
            run.append(record(1))
            raise KeyboardInterrupt
        xml = JUnitXml.fromfile(str(path))
        assert (xml.tests, xml.errors) == (2, 1) and "has not finished" in messages(xml)[0]
        for status in (0, 1, 2):
            with junit_of_run(run.folder, path):
                run.finish(status)
            assert JUnitXml.fromfile(str(path)).errors == bool(status)


def test_a_case_counts_once_on_each_chip(tmp_path):
    results = [("910B", Status.FAIL), ("910D", Status.FAIL), ("910B", Status.PASS)]
    runs = [
        stored_run(tmp_path, [record(1, status)], chip=chip, versions={"label": str(build)}).folder
        for build, (chip, status) in enumerate(results)
    ]
    assert [(case.classname, case.is_passed) for suite in reported(tmp_path, *runs) for case in suite] == [
        (f"{OP}.npu-910B.npu.Sheet1", True),
        (f"{OP}.npu-910D.npu.Sheet1", False),
    ]
