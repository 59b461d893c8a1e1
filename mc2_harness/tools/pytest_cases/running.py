"""Runs a session's cases when the first of them is needed, and gives each test its own result."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pytest

from mc2_harness.results.exit_status import is_red
from mc2_harness.results.record import CaseRecord, Status, row_key
from mc2_harness.results.store import load_run
from mc2_harness.results.wording import describe_flake
from mc2_harness.tools.pytest_cases.collecting import Request
from mc2_harness.tools.pytest_cases.source import WANTED
from mc2_harness.tools.python_run.process import FinishedRun, describe, run_command

_OUTPUT_SHOWN = 2000


class Answer(NamedTuple):
    record: CaseRecord | None
    problem: str = ""
    """Why the case did not run, or why its result does not count. No mark excuses that."""


def launch(requests: Iterable[Request], folder: Path) -> dict[Request, Answer]:
    """They have the same flags."""
    first, *_ = requests = list(requests)
    listed = folder / "cases.json"
    listed.write_bytes(WANTED.dump_json(list(dict.fromkeys(each.wanted for each in requests))))
    plugins = dict.fromkeys(word for each in requests for word in each.plugins)
    try:
        run = run_command([f"--given-cases={listed}", f"--out={folder}", *plugins, *first.flags])
    except ValueError as error:
        return dict.fromkeys(requests, Answer(None, str(error)))
    for warning in re.findall(r"^warning: (.+)$", run.output, re.MULTILINE):
        warnings.warn(warning, stacklevel=1)
    if "--show-output" in first.flags:
        print(run.output)
    records, problem = {row_key(record): record for record in run.results}, _problem(run)
    answers = {}
    for each in requests:
        record = records.get((each.wanted.workbook, each.wanted.sheet, each.wanted.number))
        if record is None:
            answers[each] = Answer(None, f"this case has no result:\n{run.output[-_OUTPUT_SHOWN:]}")
        elif each.fingerprint not in (None, record.fingerprint):
            answers[each] = Answer(None, "its row has changed since pytest collected it")
        else:
            answers[each] = Answer(record, describe(record) if record.was_rejected else problem)
    return answers


def _problem(run: FinishedRun) -> str:
    """What is wrong with the run as a whole, such as a kernels file that no case used."""
    if run.folder and (error := load_run(run.folder).info.error):
        return error
    is_explained = any(is_red(each) or each.status is Status.SKIP for each in run.results)
    if run.exit_status and not is_explained:
        return f"the run ended with status {run.exit_status}:\n{run.output[-_OUTPUT_SHOWN:]}"
    return ""


def judge(answer: Answer, request: Request) -> None:
    """Returns only if the case has passed."""
    if answer.problem or (record := answer.record) is None:
        pytest.fail(answer.problem, pytrace=False)
    if record.status is Status.SKIP and "--fail-on-skip" not in request.flags:
        pytest.skip(record.message)
    if record.waiver:
        pytest.xfail(record.waiver)
    if is_red(record) or record.status is not Status.PASS:
        change = record.timing and record.timing.change
        more = [describe_flake(record.earlier_failures)] if record.is_flaky else []
        more += [f"against the baseline: {change}"] if change else []
        more += [
            f"rank {output.rank} {output.output}{each.index}: "
            f"expected {each.expected:.6g}, got {each.actual:.6g}"
            for output in record.wrong_outputs[:1]
            for each in output.worst[:3]
        ]
        pytest.fail(
            "\n  ".join([describe(record), *more, *(f"note: {note}" for note in record.notes)]), pytrace=False
        )
