"""Starts tests/launch/driver.py as a user would, and reads what it prints."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil

DRIVER = Path(__file__).with_name("driver.py")
PATIENCE = 90


def step(name, size, timeout=30, **task):
    """A call of Cluster.run with one task."""
    return {"name": name, "size": size, "timeout": timeout, "tasks": [task]}


def torchrun(processes, *flags):
    return ["-m", "torch.distributed.run", f"--nproc_per_node={processes}", *flags]


def wait_for(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


class Launch:
    def __init__(self, folder, plan, launcher=(), host=None, **variables):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        command = [sys.executable, *launcher, str(DRIVER), json.dumps(plan)]
        unset = ("OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                host.command(*command) if host else command,
                cwd=folder,
                env={**environment, "PYTHONPATH": str(DRIVER.parents[2]), **variables},
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def wait(self):
        """Waits for the end, and returns the printed lines by name."""
        self.status = self.process.wait(PATIENCE)
        self.stderr = (self.folder / "stderr").read_text()
        print(self.stderr)
        lines = defaultdict(list)
        for line in map(json.loads, (self.folder / "stdout").read_text().splitlines()):
            lines[line["name"]].append(line)
        return lines

    def wait_for_hang(self, rank):
        wait_for(
            lambda: (self.folder / f"hanging-{rank}").exists() or self.process.poll() is not None, PATIENCE
        )

    def survivors(self):
        """Every process of the launch works in its folder, whoever its parent has become."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.cwd() == str(self.folder):
                    found.append(process)
        return found


def totals(outcome):
    return [result["total"] for result in outcome["results"]]


def pids(outcome):
    return [report["pid"] for report in outcome["reports"]]
