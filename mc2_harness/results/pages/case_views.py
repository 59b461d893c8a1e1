"""One case of a night, as the page shows it."""

import shlex
from collections.abc import Iterator
from math import prod

from mc2_harness.results.curves import outcome_of
from mc2_harness.results.pages.headline import marks_of
from mc2_harness.results.pages.rendering import View
from mc2_harness.results.record import CaseRecord, Status, WrongOutput
from mc2_harness.results.report.merge import SAVED, Entry, grouped
from mc2_harness.results.timing import Measurement, Timing
from mc2_harness.results.timing_statistics import figures_of
from mc2_harness.results.wording import (
    counted,
    describe_flake,
    describe_limit,
    describe_slow_rank,
    name_ranks,
    name_values,
)

_LONGEST_SUMMARY = 160


def case_view(entry: Entry) -> View:
    record, timing = entry.record, entry.record.valid_timing
    folder = entry.run.working_folder
    was = entry.before.value if entry.before else "absent"
    return {
        "name": record.case_name,
        "number": record.case_number,
        "op": record.op,
        "target": entry.target,
        "status": entry.status,
        "badge": _badge(entry),
        "was": was if entry.compared and entry.before != record.status else None,
        "marks": list(marks_of(entry)),
        "isRed": entry.is_red,
        "fault": fault_of(entry),
        "shape": _shape(record),
        "options": name_values({key: text for key, text in record.form.options.items() if key != "dtype"}),
        "where": _where(entry),
        "summary": _summary(entry),
        "lines": list(_lines(entry)),
        "inputs": ", ".join(f"{each.name} {each.shape} {each.dtype}" for each in record.form.inputs),
        "pictures": list(_pictures(record)),
        "rerun": f"cd {shlex.quote(folder)} && {record.repro}" if folder else record.repro,
        "rerunOn": f"on {entry.run.host or 'its server'}" + ", in the folder of the run" * (not folder),
        "isTimed": record.purpose == "performance" or record.timing is not None,
        "timing": _timing_view(timing) if timing else None,
    }


def fault_of(entry: Entry) -> str | None:
    """What failures are grouped by."""
    record = entry.record
    return record.fault or record.status.value if entry.failed and record.attempt else None


def _badge(entry: Entry) -> str:
    """A result that is right but turns the night red must not wear a green PASS."""
    if entry.failed:
        return entry.status
    return "FLAKY" if entry.record.is_flaky else "SLOWER" if entry.regressed else entry.status


def _shape(record: CaseRecord) -> str:
    form = record.form
    if form.inputs or form.sizes:
        shapes = " ".join(str(each.shape) for each in form.inputs[:2])
        return f"{name_values(form.sizes) or shapes} · {' '.join(form.dtypes)}"
    # Before format 3 only a timing had the cells.
    if record.timing and len(cells := record.timing.input_cells) == 3:
        return f"{cells[0]} · {cells[2]}"
    return "shape not recorded"


def _where(entry: Entry) -> str:
    record = entry.record
    parts = [
        f"{record.sheet} case {record.case_number}",
        f"scene {record.scene}",
        counted(record.world_size, "rank"),
        entry.checks,
        f"attempt {record.attempt}" * (record.attempt > 1),
    ]
    return " · ".join(filter(None, parts))


def _summary(entry: Entry) -> str:
    """The one line that a closed row has."""
    text = " ".join(next(_findings(entry), "").split())
    return text if len(text) <= _LONGEST_SUMMARY else text[: _LONGEST_SUMMARY - 1] + "…"


def _findings(entry: Entry) -> Iterator[str]:
    record, change = entry.record, entry.change
    if record.waiver:
        yield f"waived: {record.waiver}"
    if finding := ": ".join(filter(None, [record.fault, record.message])):
        ranks = name_ranks(record.ranks)
        yield f"{finding} ({ranks})" if record.ranks and ranks not in finding else finding
    elif record.ranks:
        yield name_ranks(record.ranks)
    if record.is_flaky:
        yield describe_flake(record.earlier_failures)
    if change and _is_notable(entry):
        took = f"; fused took {change.baseline.fused_us.value:,.1f} us there" if change.baseline else ""
        yield f"against the baseline: {change}{took}"
    if (timing := record.valid_timing) and timing.slow_rank is not None:
        yield describe_slow_rank(timing)
    if entry.status == SAVED:
        yield "its inputs were saved, and nothing was judged"


def _is_notable(entry: Entry) -> bool:
    """Whether its comparison with the baseline belongs in the closed row."""
    is_faster = entry.change is not None and entry.change.verdict == "faster"
    return entry.regressed or is_faster or entry.looks_slower or entry.is_not_compared


def _lines(entry: Entry) -> Iterator[str]:
    record, change = entry.record, entry.change
    yield from _findings(entry)
    if record.timing and not record.valid_timing:
        cause = ", because the result is wrong" if record.status is Status.FAIL else ""
        yield f"its timing is not valid{cause}"
    elif change and not _is_notable(entry):
        yield f"against the baseline: {change}"
    if record.margin:
        sampled = ", on sampled columns" * (record.method == "sampled")
        yield f"error margin: the worst element is {record.margin.worst_units:.2f} noise units off{sampled}"
    if record.unchecked_share:
        yield f"{record.unchecked_share:.1%} of the elements are not checked"
    yield from (f"note: {note}" for note in record.notes)


def _pictures(record: CaseRecord) -> Iterator[View]:
    """Ranks that are wrong in just the same way, as after an all-reduce, share a picture."""
    for alike in grouped(record.wrong_outputs, lambda each: each.model_dump_json(exclude={"rank"})).values():
        wrong = alike[0]
        yield {
            "title": f"{name_ranks(each.rank for each in alike)}: {wrong.output} {wrong.shape}",
            "caption": _caption(wrong),
            "tiles": wrong.error_map,
            "rows": wrong.compared_rows or prod(wrong.shape[:-1]),
            "rowTitle": _row_title(wrong),
            "columns": prod(wrong.shape[-1:]),
        }


def _caption(wrong: WrongOutput) -> str:
    worst = [f"{each.index} is {each.actual:.5g}, not {each.expected:.5g}" for each in wrong.worst[:1]]
    return "; ".join([counted(wrong.wrong_elements, "wrong element"), *worst])


def _row_title(wrong: WrongOutput) -> str:
    if wrong.compared_rows not in (None, prod(wrong.shape[:-1])):
        return "row, of the defined ones"
    return "row, over all leading axes" if len(wrong.shape) > 2 else "row"


def _timing_view(timing: Timing) -> View:
    figures = figures_of(timing)
    parts = {**timing.kernels_us, "together": timing.kernels_together_us} if timing.kernels_us else {}
    phases = {"compute": timing.compute_us, "communication": timing.communication_us}
    mask_rate = f"mask rate {timing.mask_rate:.2f}, " * all([timing.fused.tflops, *phases.values()])
    return {
        "speedUp": figures.speed_up,
        "outcome": outcome_of(figures),
        "limit": timing.limit_share and f"{timing.limit_share:.0%} of the limit ({timing.bound_by})",
        "fused": _measurement_view(timing.fused, parts),
        "cascade": _measurement_view(timing.cascade, phases),
        "slowRank": timing.slow_rank,
        "isNoisy": timing.noisy,
        "lines": [describe_limit(timing), f"{mask_rate}{len(timing.fused.samples_us)} samples each"],
    }


def _measurement_view(measured: Measurement, parts: dict[str, float | None]) -> View:
    return {
        "us": measured.median_us,
        "interval": measured.interval_us,
        "parts": [(name, time) for name, time in parts.items() if time],
        "tflops": measured.tflops,
        "bus": measured.bus_gb_per_s,
        "mb": measured.memory_mb,
        "ranks": measured.rank_medians_us,
        "own": measured.rank_own_us,
    }
