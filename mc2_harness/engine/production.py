"""Compares a timed case with the time that its row brought from a production profile."""

from collections.abc import Iterator

from mc2_harness.cases.case import Case
from mc2_harness.cases.names import PRODUCTION_US
from mc2_harness.results.record import Result


def against_production(case: Case, result: Result) -> Iterator[str]:
    production, timing = case.cells.get(PRODUCTION_US), result.valid_timing
    if timing and isinstance(production, int | float) and production > 0:
        ratio = timing.fused.median_us / production
        yield f"in production it took {production:,.1f} us, and here it takes {ratio:,.2f} times that"
