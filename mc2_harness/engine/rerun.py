"""--rerun-failed as a source of cases."""

from dataclasses import dataclass

from mc2_harness.cases.case import Case
from mc2_harness.engine.config import CaseSource, RunConfig, Warn
from mc2_harness.errors import InputError
from mc2_harness.results.report.completeness import gaps_in_run
from mc2_harness.results.store import Run

_MOST_NAMED = 3


@dataclass(frozen=True)
class FailedCases:
    """Those of a source's cases that failed, were flaky or had no result in an earlier run."""

    source: CaseSource
    earlier: Run

    @property
    def words(self) -> tuple[str, ...]:
        return *self.source.words, "--rerun-failed", self.earlier.info.id

    @property
    def is_mixed(self) -> bool:
        return self.source.is_mixed

    def cases(self, config: RunConfig, warn: Warn) -> list[Case]:
        """By name, since a row may have moved or been corrected."""
        run = self.earlier
        failed = [
            (each.op, each.sheet, each.case_name) for each in run.all_cases if each.failed or each.is_flaky
        ]
        if not failed:
            raise InputError(f"--rerun-failed: run {run.info.id} has no case that failed")
        for gap in gaps_in_run(run):
            warn(gap)
        wanted = set(failed)
        cases = [case for case in self.source.cases(config, warn) if _name(case) in wanted]
        found = set(map(_name, cases))
        if gone := [name for op, sheet, name in failed if (op, sheet, name) not in found]:
            raise InputError(
                f"--rerun-failed: {len(gone)} case(s) that failed in run {run.info.id} are not among "
                f"the cases now, such as {', '.join(gone[:_MOST_NAMED])}"
            )
        return cases


def _name(case: Case) -> tuple[str, str, str]:
    return case.op, case.origin.sheet, case.name
