"""A sweep's waivers and flaky cases."""

from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.listener import Listener
from mc2_harness.results.exit_status import FAILED, PASSED
from mc2_harness.results.files import printable
from mc2_harness.results.record import Waivers
from mc2_harness.results.store import StoredCases
from mc2_harness.results.waiver_file import read_waivers
from mc2_harness.results.waivers import outdated_in_run
from mc2_harness.results.wording import describe_flake


def waivers_of(config: RunConfig) -> Waivers | None:
    return read_waivers(config.waivers) if config.waivers else None


def report_known_failures(cases: StoredCases, listener: Listener) -> int:
    """Lists the flaky and the waived cases. Returns the exit status that the waivers themselves earn."""
    for record in cases:
        name = f"{record.op}  {record.case_name}"
        if record.is_flaky:
            listener.say(printable(f"flaky: {name}  {describe_flake(record.earlier_failures)}"))
        if record.waiver:
            listener.say(printable(f"waived: {name}  {record.waiver}"))
    outdated = outdated_in_run(cases, cases.info) if cases.info.waivers else []
    for line in outdated:
        listener.error(line)
    return FAILED if outdated else PASSED
