"""Runs the whole command in a fork of a process that has imported torch, which saves seconds a time."""

import csv
import multiprocessing
import os
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path

from mc2_harness.results.store import load_run
from tests.commands import ROOT, records_in

PATIENCE = 300
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["torch._dynamo.backends.debugging", "mc2_harness.cli.sweep_run"])


def _command(words, folder, variables, outputs):
    os.chdir(folder)
    os.environ.update(variables)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    from mc2_harness.cli.main import main

    sys.exit(main(words, "op_class"))


class Started:
    def __init__(self, folder, *words, **variables):
        self.folder = Path(folder)
        self._outputs = [tempfile.NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        names = [output.name for output in self._outputs]
        self.process = _FORKS.Process(target=_command, args=([*map(str, words)], folder, variables, names))
        self.process.start()

    def wait(self):
        self.process.join(PATIENCE)
        self.status = self.process.exitcode
        self.process.kill()
        self.stdout, self.stderr = (output.read() for output in self._outputs)
        print(self.stdout, self.stderr)
        assert "Traceback" not in self.stderr
        return self

    @cached_property
    def records(self):
        return records_in(self.folder)

    @cached_property
    def run(self):
        return load_run(self.folder)

    def csv(self, name):
        return rows_of(self.folder / name)


def sweep(folder, *words, **variables):
    return Started(folder, *words, **variables).wait()


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def statuses(records):
    return {name: record.status.value for name, record in records.items()}


def torchrun(ranks, *words, launcher=("--standalone",)):
    start = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *launcher]
    return [*start, "--", str(ROOT / "mc2_test.py"), *map(str, words)]


def side_by_side(*jobs):
    """Runs (command, folder, environment) jobs at once. Returns each one's status, stdout and stderr."""
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    processes = [subprocess.Popen(words, cwd=cwd, env=env, text=True, **pipes) for words, cwd, env in jobs]
    try:
        outputs = [process.communicate(timeout=PATIENCE) for process in processes]
    finally:
        for process in processes:
            process.kill()
    print(outputs)
    return [(process.returncode, *output) for process, output in zip(processes, outputs, strict=True)]
