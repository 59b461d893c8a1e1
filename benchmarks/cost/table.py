"""The lines of the printed table."""

import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil
from rich import box
from rich.console import Console
from rich.table import Table


class Figure(NamedTuple):
    value: float
    unit: str
    label: str = ""

    def __str__(self) -> str:
        return f"{self.value:,.{2 if self.unit == 's' else 0}f} {self.unit} {self.label}".strip()


class Line(NamedTuple):
    """A line without a target explains the one above it."""

    work: str
    ours: str
    baseline: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None


def seconds(value: float, label: str = "") -> Figure:
    return Figure(value, "s", label)


def milliseconds(value: float, label: str = "") -> Figure:
    return Figure(value * 1000, "ms", label)


def mebibytes(count: float, label: str = "") -> Figure:
    return Figure(count / 2**20, "MiB", label)


def times_less(work: str, ours: Figure, baseline: Figure, least: float) -> Line:
    ratio = baseline.value / ours.value
    return Line(work, str(ours), str(baseline), f"{ratio:.2f}x less", f"{least:g}x less", ratio >= least)


def times(work: str, ours: Figure, baseline: Figure, most: float | None = None) -> Line:
    ratio = ours.value / baseline.value
    line = Line(work, str(ours), str(baseline), f"{ratio:.2f}x")
    return line._replace(target=f"at most {most:g}x", met=ratio <= most) if most else line


def show(lines: Sequence[Line]) -> None:
    table = Table("Work", "Ours", "Baseline", "Ratio", "Target", "Result", box=box.MARKDOWN)
    for *cells, met in lines:
        table.add_row(*cells, {True: "met", False: "MISSED", None: ""}[met])
    Console(width=200, markup=False).print(table)


def machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        f"torch {version('torch')}, cpu device; {psutil.cpu_percent(0.5):.0f}% busy at the start"
    )
