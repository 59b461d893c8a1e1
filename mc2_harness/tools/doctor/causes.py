"""The likely cause of a problem, and what to do about it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mc2_harness.results.ascend_logs.codes import explanation_in
from mc2_harness.results.record import CaseRecord, Status
from mc2_harness.tools.doctor.checkup import Level, Problem, Suspect

SEND_ARCHIVE = "Send us the archive."
CHECK_CARDS = "Look at the cards' health and processes in `npu-smi info`."
FREE_PORT = "Stop the job that holds HCCL's port, or set HCCL_IF_BASE_PORT."
PORT_CODES = ("EI0019", "EJ0003", "port-in-use")
_UPGRADE = "Install a CANN and a torch_npu that have it, or do not test it."
_ADVICE = {
    Suspect.INSTALL: "Fix what the message names. `mc2-test explain` reads CANN's logs in the folder `log`.",
    Suspect.KERNEL: "Report it to the kernel's author.",
    Suspect.TOOL: SEND_ARCHIVE,
}
_ADVICE_BY_CODE = {
    **dict.fromkeys(PORT_CODES, FREE_PORT),
    **dict.fromkeys(("EJ0001", "507033", "207001", "EL0004", "ERR00006", "out-of-memory"), CHECK_CARDS),
    **dict.fromkeys(("561003", "not-installed"), _UPGRADE),
    "buffer-too-small": "Raise HCCL_BUFFSIZE.",
}
_OLD_ENTRY = re.compile(r"unexpected keyword argument|Unknown keyword argument|expected at most \d+ argument")
_IN_KERNEL = re.compile(r"in phase '(fused|warming up|mc2_aclnn_runner)'|mc2_aclnn_runner died")
_IN_CASCADE = re.compile(r"in phase 'cascade'")
# If this many operators ran and none is right, the kernels are hardly the cause.
_MANY_OPERATORS = 3


def cause_of_error(message: str, otherwise: Suspect) -> tuple[Suspect, str]:
    if _OLD_ENTRY.search(message):
        return Suspect.INSTALL, _UPGRADE
    known = explanation_in(message)
    if known and known.cause in ("arguments", "tiling"):
        return Suspect.TOOL, f"This CANN refuses a call that the tool considers legal. {SEND_ARCHIVE}"
    suspects = {"environment": Suspect.INSTALL, "kernel": Suspect.KERNEL}
    suspect = suspects.get(known.cause, otherwise) if known else otherwise
    return suspect, _ADVICE_BY_CODE.get(known.code if known else "", _ADVICE[suspect])


def problems_of(records: Sequence[CaseRecord]) -> Iterator[Problem]:
    """One for each operator's cases that went wrong in the same way."""
    ran = [record for record in records if record.status is not Status.SKIP]
    are_all_wrong = len({record.op for record in ran}) >= _MANY_OPERATORS and all(each.failed for each in ran)
    alike = defaultdict(list)
    for record in records:
        if record.status is not Status.PASS:
            alike[record.op, record.status, _judged(record, are_all_wrong)].append(record)
    for (op, status, (level, suspect, advice)), (first, *others) in alike.items():
        finding = ": ".join(filter(None, (status.value, first.fault, first.message)))
        what = f"{op}, case {first.case_number}{f' and {len(others)} more' if others else ''}: {finding}"
        yield Problem(level, what, suspect, f"{advice} Rerun: {first.repro}" if level == "FAIL" else advice)


def _judged(record: CaseRecord, are_all_wrong: bool) -> tuple[Level, Suspect, str]:
    if record.waiver:
        return "KNOWN", Suspect.KERNEL, f"No action is needed: the failure is known. {record.waiver}"
    if record.status is Status.SKIP:
        return "WARN", Suspect.INSTALL, "It was not tested. Install what it needs, if you want to test it."
    if record.status is Status.FAIL and are_all_wrong:
        return (
            "FAIL",
            Suspect.TOOL,
            f"No operator passes, so the verdict may not fit the chip. {SEND_ARCHIVE}",
        )
    if record.status is Status.FAIL or _IN_KERNEL.search(record.message):
        return "FAIL", *cause_of_error(record.message, Suspect.KERNEL)
    # The cascade is made of the device's own small operators and collectives.
    is_stuck = record.status is not Status.ERROR and _IN_CASCADE.search(record.message)
    return "FAIL", *cause_of_error(record.message, Suspect.INSTALL if is_stuck else Suspect.TOOL)
