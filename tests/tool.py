"""Starts the tool for a test, and reads what it leaves.

launch(folder, "--xlsx", book, FAULT="x")           a fork of a process that has imported torch
launch(folder, ..., fresh=True)                     a new interpreter, which costs seconds more
launch(folder, ..., env=StandIn(f).environment())   a new interpreter with this whole environment
launch(folder, ..., torchrun=2)                     two processes under torchrun
launch(folder, ..., host=host)                      in a network namespace
launch(folder, ..., program="script/x.py")          another Python program
start(folder, ...)                                  the same, but returns at once; call wait() later
call(capsys, "check", ...)                          in this process, for commands that start no rank
"""

import csv
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from mc2_harness.cli.main import main
from mc2_harness.results.store import load_run

ROOT = Path(__file__).parent.parent
ENTRY = ROOT / "mc2_test.py"
TIME_LIMIT = 900

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preload"])


class Launch:
    """After wait(), it has `status`, `stdout`, `stderr`, and `output`, which is both."""

    def __init__(
        self, folder, *words, fresh=False, env=None, torchrun=0, host=None, program=ENTRY, **variables
    ):
        self.folder = Path(folder)
        self._files = [tempfile.NamedTemporaryFile("r", errors="replace") for _ in range(2)]  # noqa: SIM115
        # torchrun prints a traceback of its own for every status but 0.
        self._may_print_traceback = torchrun or program != ENTRY
        argv = [str(program), *map(str, words)]
        self.out = self.folder / (argv[argv.index("--out") + 1] if "--out" in argv[:-1] else "")
        environment = {**(env or os.environ), **variables}
        if fresh or env or torchrun or host or program != ENTRY:
            launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={torchrun}", "--"]
            command = [sys.executable, *(launcher if torchrun else []), *argv]
            command = host.command(*command) if host else command
            with Path(self._files[0].name).open("a") as out, Path(self._files[1].name).open("a") as err:
                self.process = subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=err)
        else:
            names = [file.name for file in self._files]
            self.process = _FORKS.Process(target=_run_in_fork, args=(argv, folder, environment, names))
            self.process.start()

    def wait(self):
        try:
            self.status = _exit_status(self.process)
        finally:
            self.process.kill()
        self.stdout, self.stderr = (file.read() for file in self._files)
        self.output = self.stdout + self.stderr
        print(self.output)
        assert self.status is not None, f"it still ran after {TIME_LIMIT} s"
        assert self._may_print_traceback or "Traceback" not in self.stderr
        return self

    @property
    def status_and_output(self):
        return self.status, self.output

    @cached_property
    def run(self):
        """The latest run in the output folder."""
        return load_run(self.out)

    @cached_property
    def records(self):
        return records_in(self.out)

    def csv(self, name):
        return rows_of(self.out / name)


start = Launch


def launch(folder, *words, **options):
    return start(folder, *words, **options).wait()


def call(capsys, *words):
    """The exit status, and all that it printed."""
    status = main(list(map(str, words)))
    return status, "".join(capsys.readouterr())


def records_in(folder):
    """Those of the latest run, by case name."""
    return {record.case_name: record for record in load_run(folder).records}


def statuses(records):
    return {name: record.status.value for name, record in records.items()}


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def _run_in_fork(argv, folder, environment, outputs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    sys.argv = argv
    runpy.run_path(argv[0])["run"]()


def _exit_status(process):
    """None if it has not ended in time."""
    if isinstance(process, subprocess.Popen):
        with suppress(subprocess.TimeoutExpired):
            process.wait(TIME_LIMIT)
        return process.returncode
    process.join(TIME_LIMIT)
    return process.exitcode
