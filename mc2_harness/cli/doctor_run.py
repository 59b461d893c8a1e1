"""A run of the doctor: a line for each step, one table of problems, and the archive. Imports no torch."""

import os
import shutil
import signal
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mc2_harness.cli.console import LastingConsole, SweepConsole
from mc2_harness.engine.config import RunConfig
from mc2_harness.errors import InputError
from mc2_harness.launch.bounds import Bounds
from mc2_harness.launch.processes import handling, interrupt
from mc2_harness.op_interface.limits import Target
from mc2_harness.results.exit_status import FAILED, INTERRUPTED, PASSED
from mc2_harness.results.files import printable, replace_file, writing
from mc2_harness.tools.doctor.archive import REPORT, write_archive
from mc2_harness.tools.doctor.checkup import CPU_RANKS, Checkup, Knowledge, Problem, StepResult
from mc2_harness.tools.doctor.install import operators_without_cann
from mc2_harness.tools.doctor.redaction import Redactor
from mc2_harness.tools.doctor.runner import Step, run_steps
from mc2_harness.tools.doctor.steps import INSTALL

_STYLES = {"OK": "green", "FAIL": "bold red"}
_WIDTH_IN_FILES = 160


def examine(config: RunConfig, names: tuple[str, ...], steps: Sequence[Step], seconds: float) -> int:
    Bounds.from_environment()  # a bad value is refused once, and not by every step
    redactor, began = Redactor(os.environ), time.monotonic()
    with writing(config.out):
        config.out.mkdir(parents=True, exist_ok=True)
        name = Path(tempfile.mkdtemp(prefix=time.strftime("doctor-%Y%m%d-%H%M%S-"), dir=config.out)).name
    known = Knowledge(ranks=config.world_size or CPU_RANKS, target=Target(config.soc))
    checkup = Checkup(config, config.out / name, names, SweepConsole, known)
    console = LastingConsole(highlight=False, markup=False, emoji=False, record=True)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _WIDTH_IN_FILES
    device = "the npu device" if config.device == "npu" else "the cpu device, which says nothing about an NPU"
    console.print(f"{len(steps)} steps within {seconds:g} s, on {device}")
    is_interrupted = False
    try:
        with handling(signal.SIGTERM, interrupt), closing(run_steps(checkup, steps, seconds)) as results:
            for result in results:
                if result.name == INSTALL and result.is_usable:
                    _load_operators(checkup)
                console.print(_line_of(result, redactor), soft_wrap=True)
    except KeyboardInterrupt:
        is_interrupted = True
    _show_end(console, checkup.known, redactor, time.monotonic() - began)
    versions = "".join(f"{name}: {version}\n" for name, version in checkup.known.versions.items())
    replace_file(checkup.folder / REPORT, f"{console.export_text()}\n{versions}".encode(errors="replace"))
    console.print(f"logs and records: {checkup.folder}", soft_wrap=True)
    console.print(f"archive: {write_archive(checkup.folder, redactor)}", soft_wrap=True)
    is_red = any(result.is_red for result in checkup.known.steps.values())
    return INTERRUPTED if is_interrupted else FAILED if is_red else PASSED


def _load_operators(checkup: Checkup) -> None:
    """Now this is known to be safe. The later steps inherit torch, and import torch_npu themselves."""
    operators = operators_without_cann(checkup)
    from mc2_harness.op_interface.loading import operator_called

    try:
        for name in checkup.names:
            operator_called(name, operators)
    except InputError:
        shutil.rmtree(checkup.folder)
        raise


def _line_of(result: StepResult, redactor: Redactor) -> Text:
    status = (result.status.ljust(8), _STYLES.get(result.status, "yellow"))
    summary = printable(redactor.text(result.summary))
    return Text.assemble(status, f"{result.name:<15}{result.seconds:4.0f} s  {summary}".rstrip())


def _show_end(console: Console, known: Knowledge, redactor: Redactor, seconds: float) -> None:
    results = known.steps.values()
    if any(result.problems for result in results):
        console.print(_table_of(results, redactor))
    counts = Counter(result.status for result in results)
    console.print(f"steps: {', '.join(f'{n} {status}' for status, n in counts.items())}, in {seconds:.0f} s")
    if known.variables:
        settings = " ".join(f"{name}={value}" for name, value in known.variables.items())
        console.print(f"the later steps ran with {settings}", soft_wrap=True)


def _table_of(results: Iterable[StepResult], redactor: Redactor) -> Table:
    """Secrets are taken out first, since a wrapped line would hide them from the archive's filter."""
    steps_with = defaultdict[Problem, list[str]](list)
    for result in results:
        for problem in result.problems:
            steps_with[problem].append(result.name)
    table = Table(show_lines=True)
    for header in ("Status", "Step", "Problem", "Likely cause", "What to do"):
        table.add_column(header, overflow="fold", no_wrap=header in ("Status", "Likely cause"))
    for problem, steps in steps_with.items():
        cells = (problem.level, ", ".join(steps), problem.what, problem.suspect.value, problem.advice)
        table.add_row(*(printable(redactor.text(cell)) for cell in cells))
    return table
