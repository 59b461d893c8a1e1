"""What the history says about a case, in words. The console and the page of trends share them."""

from collections.abc import Callable

from mc2_harness.results.database.schema import FLAKY
from mc2_harness.results.database.trends import History


def _failing(history: History) -> list[str]:
    if not (streak := history.same_failures):
        return []
    first, last, passed = streak[0], streak[-1], history.last_pass
    verdict = f"{last.status} ({last.fault})" if last.fault else last.status
    lines = [
        f"{verdict if last.attempt else 'no result'} since {first.run}, "
        f"{len(streak)} run(s) up to {last.run.id}",
        f"with {first.run.known_versions}",
    ]
    if others := history.failing_streak[: -len(streak)]:
        changes = first.run.changes_since(others[-1].run) or "the same versions"
        lines.append(
            f"a new failure: it was {others[-1].status} in run {others[-1].run.id}; then {changes}. "
            f"It has not passed since {others[0].run}"
        )
    if passed is None:
        return [*lines, "no pass in this period"]
    changes = history.failing_streak[0].run.changes_since(passed.run) or "the same versions"
    return [*lines, f"last passed in run {passed.run.id}; then {changes}"]


def _flaky(history: History) -> list[str]:
    if not history.is_flaky:
        return []
    if retried := [outcome for outcome in history.outcomes if outcome.status == FLAKY]:
        runs = f"{len(retried)} of {len(history.outcomes)} runs"
        return [f"failed and then passed in {runs}, last in run {retried[-1].run.id}"]
    failures = sum(not outcome.passed for outcome in history.outcomes)
    return [f"failed {failures} of {len(history.outcomes)} runs; the result varies under the same versions"]


def _time_change(history: History) -> list[str]:
    if not (change := history.time_change):
        return []
    usual, last = change
    return [
        f"{usual:.1f} us -> {last:.1f} us ({last / usual - 1:+.0%}), from the earlier median to the last run"
    ]


# By title. Each gives no lines for a case that it does not concern.
FINDINGS: dict[str, Callable[[History], list[str]]] = {
    "Failing": _failing,
    "Flaky": _flaky,
    "Time changed": _time_change,
    "Stepped": lambda history: list(map(str, history.steps)),
}
