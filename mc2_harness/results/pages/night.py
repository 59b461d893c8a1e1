"""The page of `mc2-test report`: one night's runs."""

from collections import Counter
from pathlib import Path

from mc2_harness.results.curves import Curve
from mc2_harness.results.pages.case_views import case_view, fault_of
from mc2_harness.results.pages.headline import FAILURE, FLAKY, MARKS, MISSING, headline_of, marks_of, tally
from mc2_harness.results.pages.rendering import View, write_page
from mc2_harness.results.record import Status
from mc2_harness.results.report.completeness import target_of
from mc2_harness.results.report.merge import NEW_FAILURE, REGRESSION, SAVED, Entry, Merged, grouped
from mc2_harness.results.timing import Figures

# What needs a look first comes first, among cases and among operators.
_URGENCY = (NEW_FAILURE, REGRESSION, FAILURE, FLAKY, MISSING)


def write_html(merged: Merged, path: Path) -> None:
    entries = sorted(merged.entries, key=_urgency)
    places = {id(entry): place for place, entry in enumerate(entries)}
    cases = [case_view(entry) for entry in entries]
    curves = [_curve_view(curve, [places[id(each)] for each in on]) for curve, on in merged.curves]
    by_operator = grouped(merged.entries, lambda entry: (entry.record.op, entry.target))
    operators = sorted(
        ((*key, tally(of_operator)) for key, of_operator in by_operator.items()),
        key=lambda row: ([-row[2][mark] for mark in _URGENCY], row[:2]),
    )
    by_target = grouped(merged.entries, lambda entry: entry.target)
    write_page(
        "night.html.jinja",
        path,
        data={"cases": cases, "curves": curves, "tones": {mark: tone for mark, (_, tone) in MARKS.items()}},
        has_plots=any(case["pictures"] or case["timing"] for case in cases),
        merged=merged,
        headline=headline_of(merged),
        counts=tally(entries),
        targets={target: tally(by_target[target]) for target in sorted(by_target)},
        operators=operators,
        culprits={
            mark: [(op, target, counts[mark]) for op, target, counts in operators if counts[mark]]
            for mark in (NEW_FAILURE if merged.baseline else FAILURE, REGRESSION)
        },
        faults=Counter(fault_of(entry) for entry in entries if FAILURE in marks_of(entry)).most_common(),
        labels=sorted({label for run in merged.runs if (label := run.info.versions.get("label"))}),
        marks=MARKS,
        statuses=[*(status.value for status in Status), SAVED],
        target_of=target_of,
    )


def _urgency(entry: Entry) -> tuple[object, ...]:
    marks = set(marks_of(entry))
    first = next((place for place, mark in enumerate(_URGENCY) if mark in marks), len(_URGENCY))
    slowdown = entry.change.ratio if entry.regressed and entry.change else 0
    return first, not marks, -slowdown, entry.target, entry.record.op


def _curve_view(curve: Curve, places: list[int]) -> View:
    crossover, baseline = curve.crossover, curve.baseline_crossover
    return {
        "axis": curve.axis,
        "conditions": curve.conditions,
        "crossover": crossover.size,
        "answer": crossover.answer,
        "remarks": [*crossover.remarks, *([f"in the baseline: {baseline.answer}"] if baseline else [])],
        "points": [
            {
                "size": point.size,
                "case": place,
                "now": _figures_view(point.figures),
                "baseline": _figures_view(point.baseline),
                "limit": timing.limit_us if (timing := point.record.valid_timing) else None,
            }
            for point, place in zip(curve.points, places, strict=True)
        ],
    }


def _figures_view(figures: Figures | None) -> View | None:
    return dict(figures) if figures else None
