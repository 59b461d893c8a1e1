"""The page of `mc2-test history --html`: each case's time and error margin, run by run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from mc2_harness.results.database.findings import FINDINGS
from mc2_harness.results.database.trends import History
from mc2_harness.results.pages.rendering import View, write_page
from mc2_harness.results.report.completeness import target_of
from mc2_harness.results.wording import counted

_TONES = {
    "failing": "bad",
    "flaky": "bad",
    "stepped": "warn",
    "time changed": "warn",
    "not run lately": "warn",
}
# A nightly case that is older than this has missed a night.
_LATELY = timedelta(hours=36)


def write_trends(histories: Sequence[History], runs_without_cases: Sequence[str], path: Path) -> None:
    by_id = {outcome.run.id: outcome.run for history in histories for outcome in history.outcomes}
    runs = sorted(by_id.values(), key=lambda run: (run.started_utc, run.id))
    places = {run.id: place for place, run in enumerate(runs)}
    cases = [_history_view(history, places, runs[-1].started_utc) for history in histories]
    cases.sort(key=lambda case: [mark not in case["marks"] for mark in _TONES])
    run_views = [
        {"id": run.id, "day": f"{run.started_utc:%m-%d}", "label": run.versions.get("label")} for run in runs
    ]
    write_page(
        "trends.html.jinja",
        path,
        data={"cases": cases, "runs": run_views, "tones": _TONES},
        has_plots=True,
        runs=runs,
        runs_without_cases=runs_without_cases,
        counts=Counter(mark for case in cases for mark in case["marks"]),
    )


def _history_view(history: History, places: Mapping[str, int], newest: datetime) -> View:
    case, outcomes, last = history.case, history.outcomes, history.outcomes[-1]
    findings = {title.lower(): lines for title, describe in FINDINGS.items() if (lines := describe(history))}
    if is_old := newest - last.run.started_utc > _LATELY:
        findings["not run lately"] = [f"skipped or absent since {last.run.started_utc:%Y-%m-%d}"]
    lines = [line for mark in _TONES for line in findings.get(mark, [])]
    where = [f"{case.sheet} case {last.case_number}", f"scene {case.scene}", counted(case.world_size, "rank")]
    return {
        "name": case.case_name,
        "number": last.case_number,
        "op": case.op,
        "target": target_of(case.device, case.chip),
        "status": last.status,
        "badge": "OLD" if is_old and last.passed else last.status,
        "marks": [mark for mark in _TONES if mark in findings],
        "shape": next((each.shape for each in reversed(outcomes) if each.shape), "shape not recorded"),
        "where": " · ".join(filter(None, [*where, case.checks, f"last in {last.run}"])),
        "summary": lines[0] if lines else "",
        "lines": lines,
        "runs": [places[each.run.id] for each in outcomes],
        "failures": [(index, each.status) for index, each in enumerate(outcomes) if not each.passed],
        "time": _series(
            [each.fused_us and (each.fused_low_us, each.fused_us, each.fused_high_us) for each in outcomes]
        ),
        "cascade": _series([each.cascade_us for each in outcomes]),
        "margin": _series([each.worst_units for each in outcomes]),
        "steps": [
            {
                "figure": step.figure,
                "run": places[step.first_after.id],
                "before": step.before,
                "after": step.after,
                "isGradual": step.is_gradual,
            }
            for step in history.steps
        ],
    }


def _series(values: Sequence[object]) -> Sequence[object] | None:
    return values if any(value is not None for value in values) else None
