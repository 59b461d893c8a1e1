"""Runs as JUnit XML, for CI servers. The file is green only if every run ended with exit status 0."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from mc2_harness.results.files import printable, replace_file
from mc2_harness.results.record import Status
from mc2_harness.results.report.merge import REGRESSION, Entry, Merged, grouped, merge
from mc2_harness.results.store import load_run
from mc2_harness.results.wording import describe_flake

_TOOL = "mc2-test"


def write_junit(merged: Merged, path: Path) -> None:
    """One suite for each run and operator, and one for what is wrong with the runs as a whole."""
    groups = grouped(merged.entries, lambda entry: (entry.run.id, entry.record.op))
    _write(map(_suite, groups.values()), [*merged.gaps, *merged.outdated_waivers], path)


def junit_before_run(path: Path, problem: str = "The run did not start: see the command's output.") -> None:
    """A command that stops early must not leave an earlier one's file."""
    if not _is_stream(path):
        _write([], [problem], path)


def _write(suites: Iterable[Element], problems: Sequence[str], path: Path) -> None:
    root = Element("testsuites", name=_TOOL)
    root.extend(suites)
    if problems:
        suite = SubElement(root, "testsuite", name=_TOOL)
        for problem in problems:
            case = SubElement(suite, "testcase", classname=_TOOL, name=problem, time="0")
            SubElement(case, "error", type="incomplete", message=problem)
    for element in (root, *root):
        element.attrib |= _totals(element)
    indent(root)
    xml = printable(tostring(root, encoding="unicode"))
    replace_file(path, f'<?xml version="1.0" encoding="utf-8"?>\n{xml}\n'.encode())


@contextmanager
def junit_of_run(folder: Path, path: Path | None) -> Iterator[None]:
    """Writes the file however the run ends, and also first: a kill must not leave an earlier run's."""

    def write() -> None:
        if path:
            write_junit(merge([load_run(folder)], all_parts=False), path)

    if path and not _is_stream(path):
        write()
    try:
        yield
    finally:
        write()


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def _totals(element: Element) -> dict[str, str]:
    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    seconds = sum(float(case.attrib["time"]) for case in element.iter("testcase"))
    return {name: str(len(list(element.iter(tag)))) for name, tag in counted.items()} | {
        "time": f"{seconds:.3f}"
    }


def _suite(entries: Sequence[Entry]) -> Element:
    first, info = entries[0], entries[0].run
    # CI servers keep one result for each class and name, so the class tells the chips and the checks apart.
    name = f"{first.record.op}.{first.target.replace(' ', '-')}"
    suite = Element("testsuite", name=name, timestamp=f"{info.started:%Y-%m-%dT%H:%M:%S}", hostname=info.host)
    properties = SubElement(suite, "properties")
    for key, value in {
        "run": info.id,
        "device": first.record.device,
        "chip": info.chip,
        **info.versions,
    }.items():
        if value:
            SubElement(properties, "property", name=key, value=value)
    suite.extend(_case(name, entry) for entry in entries)
    return suite


def _case(suite: str, entry: Entry) -> Element:
    record = entry.record
    case = Element(
        "testcase",
        classname=f"{suite}.{record.scene}.{record.sheet} {entry.checks}".rstrip(),
        name=record.case_name,
        attrib={"file": record.workbook} if record.workbook else {},
        time=f"{record.seconds.total:.3f}",
    )
    kind, message = record.fault or record.status.value, record.message
    lines = [": ".join(filter(None, [record.status.value, record.fault, message]))]
    if record.is_flaky:
        kind, message = "flaky", describe_flake(record.earlier_failures)
        lines = [f"{kind}: {message}"]
    if entry.regressed:
        kind, message = REGRESSION, str(entry.change)
        lines = [f"{kind}: {message}"]
    if record.ranks:
        lines.append(f"ranks: {', '.join(map(str, record.ranks))} of {record.world_size}")
    if record.waiver:
        kind, message = "waived", f"waived: {record.waiver}"
    if entry.is_red or record.waiver or record.status is Status.SKIP:
        failure = "failure" if entry.regressed or record.is_flaky or record.status is Status.FAIL else "error"
        tag = failure if entry.is_red else "skipped"
        diagnosis = "\n".join([*lines, *record.notes, f"rerun: {record.repro}"])
        SubElement(case, tag, type=kind, message=message or kind).text = diagnosis
    elif record.notes:
        SubElement(case, "system-out").text = "\n".join(record.notes)
    return case
