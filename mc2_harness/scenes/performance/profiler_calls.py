"""Finds the calls in a profile that somebody else recorded, where nothing marks them.

A call is the sequence of tasks that repeats back to back around a collective or a fused kernel. Any such
kernel outside that sequence is a call by itself, and so is every task of a profile that has none.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mc2_harness.scenes.performance.profiler_csv import call_time, without_ai_cpu

# Fused kernels have the task type of any other kernel. Only their names show that they communicate.
COMMUNICATING_NAMES = "(?i)all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|distribute"
MOST_TASKS_PER_CALL = 32


def find_calls(tasks: pd.DataFrame) -> pd.DataFrame:
    """One row per call: `device`, `call` (its tasks' types), `total_us`, `communication_us`, `compute_us`."""
    found = []
    for device, on_device in without_ai_cpu(tasks).groupby("device"):
        for call in _split(_without_bystanders(on_device)):
            time = call_time(call)
            found.append(
                (device, " + ".join(call["kind"]), time.total_us, time.communication_us, time.compute_us)
            )
    return pd.DataFrame(found, columns=["device", "call", "total_us", "communication_us", "compute_us"])


def fused_kernel_times(call: pd.DataFrame) -> dict[str, float]:
    """The microseconds of each type of kernel that communicates by itself."""
    fused = call[~call["communicates"] & call["name"].str.contains(COMMUNICATING_NAMES)]
    return {str(kind): call_time(tasks).total_us for kind, tasks in fused.groupby("op_type", sort=False)}


def _without_bystanders(tasks: pd.DataFrame) -> pd.DataFrame:
    """A kernel that runs in a collective's shadow is other work, which the application overlaps with it."""
    collectives = tasks[tasks["communicates"]]
    reached = np.append(-np.inf, (collectives["start"] + collectives["duration"]).cummax())
    middles = tasks["start"] + tasks["duration"] / 2
    shadowed = middles < reached[np.searchsorted(collectives["start"], middles)]
    return tasks[tasks["communicates"] | ~shadowed]


def _split(tasks: pd.DataFrame) -> list[pd.DataFrame]:
    # Level0 profiles have no types, and a collective's name ends in serial numbers.
    names = tasks["name"].str.replace(r"[_\d]+$", "", regex=True)
    tasks = tasks.assign(kind=tasks["op_type"].mask(tasks["op_type"].isin(["N/A", ""]), names))
    kinds = pd.factorize(tasks["kind"])[0]
    anchors = (tasks["communicates"] | names.str.contains(COMMUNICATING_NAMES)).to_numpy()
    if not anchors.any():
        return [tasks[index : index + 1] for index in range(len(tasks))]
    sequence = _repeating_sequence(kinds, anchors)
    calls, index = [], 0
    while index < len(tasks):
        repeats = bool(sequence) and kinds[index : index + len(sequence)].tolist() == sequence
        length = len(sequence) if repeats else 1
        if repeats or anchors[index]:
            calls.append(tasks[index : index + length])
        index += length
    return calls


def _repeating_sequence(kinds: NDArray[np.intp], anchors: NDArray[np.bool_]) -> list[int]:
    """The shortest sequence with an anchor in it whose unbroken repetition covers the most tasks."""
    best: list[int] = []
    most_covered = 0
    for length in range(1, min(MOST_TASKS_PER_CALL, len(kinds) // 2) + 1):
        recurs = np.concatenate([[False], kinds[length:] == kinds[:-length], [False]])
        for start, stop in np.flatnonzero(np.diff(recurs)).reshape(-1, 2):
            covered = stop - start + length
            if covered >= 2 * length and covered > most_covered and anchors[start : start + length].any():
                best, most_covered = kinds[start : start + length].tolist(), covered
    return best
