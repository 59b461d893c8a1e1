"""Records and runs for the tests of everything that reads them."""

from mc2_harness.results.csv_files import CsvFiles
from mc2_harness.results.exit_status import exit_status
from mc2_harness.results.record import CaseRecord, RunInfo, Status, row_key
from mc2_harness.results.run_writer import RunWriter
from mc2_harness.results.store import load_run
from mc2_harness.results.timing import Measurement, Timing

OP = "aclnnMatmulAllReduce"


def record(number=1, status=Status.PASS, **fields):
    defaults = {
        "op": OP,
        "workbook": f"excel/{OP}.xlsx",
        "sheet": "Sheet1",
        "case_name": f"case_{number}",
        "fingerprint": f"row{number}",
        "scene": "npu",
        "device": "npu",
        "world_size": 2,
        "repro": f"mc2-test --xlsx excel/{OP}.xlsx --cases {number}",
    }
    return CaseRecord(case_number=number, status=status, **defaults | fields)


def info(**fields):
    defaults = {
        "command": ["mc2-test"],
        "identity": "night",
        "scene": "npu",
        "device": "npu",
        "world_size": 2,
    }
    return RunInfo(**defaults | fields)


def timing(fused_us=100.0, cascade_us=150.0, **fields):
    def measured(median):
        return Measurement(
            samples_us=[median * (1 + step / 1000) for step in range(-10, 11)],
            median_us=median,
            interval_us=(median * 0.98, median * 1.02),
            rank_medians_us=[median, median],
            memory_mb=1.0,
        )

    phases = {"communication_us": cascade_us * 0.4, "compute_us": cascade_us * 0.6}
    return Timing(fused=measured(fused_us), cascade=measured(cascade_us), **phases | fields)


def writer(out, resume=False, **info_fields):
    start = RunWriter.resume if resume else RunWriter.create
    return start(out, info(**info_fields), CsvFiles(out, cpu_apart=False, legacy_stems={}))


def stored_run(out, records, **info_fields):
    with writer(out, **info_fields) as run:
        records = list(records)
        run.write_plan({row_key(each): each for each in records}.values())
        for each in records:
            run.append(each)
        run.finish(exit_status(load_run(run.folder).all_cases, fail_on_skip=False))
    return load_run(run.folder)
