"""Splits an Ascend profile that many cases share into their calls and their folders."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from mc2_harness.errors import InputError
from mc2_harness.scenes.performance.profiler_calls import fused_kernel_times
from mc2_harness.scenes.performance.profiler_csv import call_time, read_profile, read_rows, without_ai_cpu
from mc2_harness.scenes.performance.timer import Readings, trace_name

# Tiny kernels that no operator under test uses. One runs before each timed call, and the other after it.
START_MARKER = "asinh"
END_MARKER = "acosh"
OUTPUT = "ASCEND_PROFILER_OUTPUT"


@dataclass
class TimedCall:
    readings: Readings
    # When the host issued it, in microseconds since 1970. The memory record goes by the host's time.
    issued_us: tuple[float, float]


def split_capture(capture: Path, calls: Sequence[TimedCall]) -> None:
    """Adds each call's time to its readings, and its rows to a new folder among their traces."""
    details = next(capture.glob(f"*/{OUTPUT}/kernel_details.csv"), None)
    if details is None:
        raise InputError(
            f"the profile is missing: torch_npu.profiler wrote no kernel_details.csv under {capture}. "
            "It only logs its failures: see the lines that it printed"
        )
    folders = {
        readings: readings.trace_folder / f"{trace_name()}_ascend_pt" / OUTPUT
        for readings in {call.readings for call in calls}
    }

    def save(path: Path, rows: pd.DataFrame, rows_by_call: Sequence["pd.Index[int]"]) -> None:
        for readings, folder in folders.items():
            own = [
                index for call, index in zip(calls, rows_by_call, strict=True) if call.readings is readings
            ]
            folder.mkdir(parents=True, exist_ok=True)
            rows.loc[np.concatenate(own)].to_csv(folder / path.name, index=False)

    for path in [details, *capture.rglob("op_summary*.csv")]:
        profile = read_profile(path)
        tasks_by_call = _marked_calls(profile.tasks, len(calls), path)
        save(path, profile.rows, [tasks.index[1:-1] for tasks in tasks_by_call])
        if path == details:
            for call, tasks in zip(calls, tasks_by_call, strict=True):
                _add_call(call.readings, tasks)
                call.readings.warning = profile.warning
    for path in details.parent.glob("memory_record*.csv"):
        rows = read_rows(path)
        stamps = pd.to_numeric(rows["Timestamp(us)"], errors="coerce")
        save(path, rows, [rows.index[stamps.between(*call.issued_us)] for call in calls])
    # The timeline stays. The raw data behind it would fill a disk in one night.
    for raw in [*capture.glob("*/PROF_*"), *capture.glob("*/FRAMEWORK")]:
        shutil.rmtree(raw, ignore_errors=True)


def _add_call(readings: Readings, with_markers: pd.DataFrame) -> None:
    tasks = without_ai_cpu(with_markers[1:-1])
    time, kernels_us = call_time(tasks), fused_kernel_times(tasks)
    starts, durations = with_markers["start"].to_numpy(), with_markers["duration"].to_numpy()
    idle_us = max(0.0, float(starts[-1] - starts[0] - durations[0]) - time.total_us)
    readings.samples_us.append(time.total_us)
    readings.profiled.append(time._replace(fused_kernels_us=sum(kernels_us.values()), idle_us=idle_us))
    readings.kernels_us.append(kernels_us)


def _marked_calls(tasks: pd.DataFrame, calls: int, path: Path) -> list[pd.DataFrame]:
    """Each call's tasks, with its two markers."""
    starts, ends = (
        np.flatnonzero(tasks["name"].str.contains(marker, case=False))
        for marker in (START_MARKER, END_MARKER)
    )
    if not len(starts) == len(ends) == calls:
        raise InputError(
            f"the profile {path} is incomplete: it shows {min(len(starts), len(ends))} of {calls} timed calls"
        )
    return [tasks[start : end + 1] for start, end in zip(starts, ends, strict=True)]
