"""Reads the device tasks of an Ascend profile: kernel_details.csv or op_summary*.csv."""

import warnings
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.errors import ParserWarning

from mc2_harness.errors import InputError
from mc2_harness.scenes.performance.call_time import CallTime, covered_us

# Our name for a column: what kernel_details.csv and op_summary*.csv call it.
COLUMNS = {
    "name": ("Name", "Op Name"),
    "op_type": ("Type", "OP Type"),
    "core": ("Accelerator Core", "Task Type"),
    "start": ("Start Time(us)", "Task Start Time(us)"),
    "duration": ("Duration(us)", "Task Duration(us)"),
}
COMMUNICATION_CORES = ("COMMUNICATION", "HCCL")


@dataclass
class Profile:
    # The file's cells, as text.
    rows: pd.DataFrame
    # The rows that have a time, in time order and under the same index: the keys of COLUMNS, `device` and
    # `communicates`. Starts count from the first.
    tasks: pd.DataFrame

    @property
    def warning(self) -> str | None:
        if untimed := len(self.rows) - len(self.tasks):
            return f"{untimed} row(s) of the profile have no readable time and are left out"
        return None


def read_rows(path: Path) -> pd.DataFrame:
    try:
        # pandas only warns when it drops the cells of a row that is longer than the header.
        with warnings.catch_warnings():
            warnings.simplefilter("error", ParserWarning)
            return pd.read_csv(path, dtype=str, keep_default_na=False, index_col=False).fillna("")
    except (OSError, ValueError, ParserWarning) as error:
        raise InputError(f"cannot read the profile {path}: {' '.join(str(error).split())}") from error


def read_profile(path: Path) -> Profile:
    rows = read_rows(path)
    tasks = pd.DataFrame({ours: _column(rows, names, path) for ours, names in COLUMNS.items()})
    tasks["device"] = rows.get("Device_id", "")
    tasks["communicates"] = tasks.core.isin(COMMUNICATION_CORES)
    times = tasks[["start", "duration"]].apply(pd.to_numeric, errors="coerce").astype(float)
    tasks = tasks[np.isfinite(times).all(axis="columns")].copy()
    if tasks.empty:
        raise InputError(f"the profile {path} is empty: it has no device task with a time")
    # A start time has 19 digits, more than a float keeps.
    starts = [Decimal(start) for start in tasks.start]
    origin = min(starts)
    tasks["start"] = [float(start - origin) for start in starts]
    tasks["duration"] = times.duration
    return Profile(rows, tasks.sort_values("start", kind="stable"))


def _column(rows: pd.DataFrame, names: tuple[str, str], path: Path) -> "pd.Series[str]":
    for name in names:
        if name in rows:
            return rows[name].str.strip()
    raise InputError(
        f"{path} has no column {names[0]!r} or {names[1]!r}: give a kernel_details or op_summary file"
    )


def without_ai_cpu(tasks: pd.DataFrame) -> pd.DataFrame:
    """AI CPU tasks run beside a fused kernel, or milliseconds before a collective: they are not its time."""
    return tasks[tasks.core != "AI_CPU"]


def call_time(tasks: pd.DataFrame) -> CallTime:
    """The time for which the device ran these tasks. Gaps between them do not count."""
    starts = tasks["start"].to_numpy()
    spans = np.column_stack([starts, starts + tasks["duration"].to_numpy()])
    return CallTime(covered_us(spans.tolist()), covered_us(spans[tasks["communicates"].to_numpy()].tolist()))
