"""The report as one HTML file that needs nothing else."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from mc2_harness.results.files import printable, replace_file
from mc2_harness.results.record import CaseRecord, Status, WrongOutput
from mc2_harness.results.report.completeness import target_of
from mc2_harness.results.report.merge import NEWS, Entry, Merged, grouped
from mc2_harness.results.report.plots import Axis, mask_rate, speed_up
from mc2_harness.results.wording import describe_flake, name_ranks

# Each list shows this many items until asked for more, so a browser lays out few however many there are.
PAGE_SIZE = 25


def write_html(merged: Merged, path: Path) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"ranks": name_ranks, "pictures": _pictures, "counts": _counts}
    environment.filters |= {"speed_up": speed_up, "mask_rate": mask_rate, "flake": describe_flake}
    environment.globals |= {"Status": Status, "PAGE_SIZE": PAGE_SIZE, "Axis": Axis, "target_of": target_of}
    entries = sorted(merged.entries, key=lambda entry: (entry.target, entry.record.op))
    failures = sorted(
        (entry for entry in entries if entry.failed and entry.is_red), key=lambda entry: entry.news is None
    )
    faults = grouped(failures, lambda entry: entry.record.fault or entry.record.status.value)
    timed = [(entry, timing) for entry in entries if (timing := entry.record.valid_timing)]
    page = environment.get_template("page.html.jinja").render(
        merged=merged,
        entries=entries,
        targets=grouped(entries, lambda entry: entry.target),
        operators=grouped(entries, lambda entry: (entry.target, entry.record.op)),
        news={kind: [entry for entry in entries if entry.news == kind] for kind in NEWS},
        known={
            "flaky": [entry for entry in entries if entry.record.is_flaky],
            "waived": [entry for entry in entries if entry.record.waiver],
        },
        faults=sorted(faults.items(), key=lambda group: -len(group[1])),
        timed=grouped(sorted(timed, key=lambda pair: pair[1].speed_up), lambda pair: pair[0].target),
    )
    replace_file(path, printable(page).encode())


def _counts(entries: Iterable[Entry]) -> Counter[Status]:
    return Counter(entry.record.status for entry in entries)


def _pictures(record: CaseRecord) -> list[tuple[list[int], WrongOutput]]:
    """Ranks that are wrong in just the same way, as after an all-reduce, share a picture."""
    alike = grouped(record.wrong_outputs, lambda wrong: wrong.model_dump_json(exclude={"rank"}))
    return [([wrong.rank for wrong in group], group[0]) for group in alike.values()]
