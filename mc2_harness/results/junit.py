"""A run as JUnit XML, for CI servers."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from mc2_harness.results.files import printable, replace_file
from mc2_harness.results.record import CaseRecord, Status
from mc2_harness.results.store import Run


def write_junit(run: Run | Sequence[Run], path: Path) -> None:
    """One suite for each run and operator. Several runs, such as the shards of one night, share the file."""
    runs = [run] if isinstance(run, Run) else run
    root = Element(
        "testsuites", _totals([record for each in runs for record in each.records]), name="mc2-test"
    )
    for each in runs:
        suites = defaultdict(list)
        for record in each.records:
            suites[f"{record.op}.{record.device}"].append(record)
        root.extend(_suite(name, records, each) for name, records in suites.items())
    indent(root)
    xml = printable(tostring(root, encoding="unicode"))
    replace_file(path, f'<?xml version="1.0" encoding="utf-8"?>\n{xml}\n'.encode())


def _tag(record: CaseRecord) -> str | None:
    return {Status.PASS: None, Status.FAIL: "failure", Status.SKIP: "skipped"}.get(record.status, "error")


def _totals(records: Sequence[CaseRecord]) -> dict[str, str]:
    tags = [_tag(record) for record in records]
    return {
        "tests": str(len(records)),
        "failures": str(tags.count("failure")),
        "errors": str(tags.count("error")),
        "skipped": str(tags.count("skipped")),
        "time": f"{sum(record.seconds.total for record in records):.3f}",
    }


def _suite(name: str, records: Sequence[CaseRecord], run: Run) -> Element:
    info = run.info
    started = f"{info.started:%Y-%m-%dT%H:%M:%S}"
    suite = Element("testsuite", _totals(records), name=name, timestamp=started, hostname=info.host)
    properties = SubElement(suite, "properties")
    for key, value in {
        "run": info.id,
        "device": records[0].device,
        "chip": info.chip,
        **info.versions,
    }.items():
        if value:
            SubElement(properties, "property", name=key, value=value)
    for record in records:
        case = SubElement(
            suite,
            "testcase",
            classname=f"{name}.{record.scene}.{record.sheet}",
            name=record.case_name,
            file=record.workbook,
            time=f"{record.seconds.total:.3f}",
        )
        if tag := _tag(record):
            kind = record.fault or record.status.value
            SubElement(case, tag, type=kind, message=record.message or kind).text = _diagnosis(record)
    return suite


def _diagnosis(record: CaseRecord) -> str:
    lines = [": ".join(filter(None, [record.status.value, record.fault, record.message]))]
    if record.ranks:
        lines.append(f"ranks: {', '.join(map(str, record.ranks))} of {record.world_size}")
    return "\n".join([*lines, *record.notes, f"rerun: {record.repro}"])
