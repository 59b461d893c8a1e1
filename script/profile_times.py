"""Prints each call's device time from an Ascend profiler's kernel_details.csv or op_summary*.csv."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mc2_harness.errors import InputError
from mc2_harness.scenes.performance.profiler_calls import find_calls
from mc2_harness.scenes.performance.profiler_csv import read_profile


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    path = parser.parse_args().file
    try:
        profile = read_profile(path)
        if profile.warning:
            print(f"warning: {profile.warning}", file=sys.stderr)
        calls = find_calls(profile.tasks)
        if calls.empty:
            raise InputError(f"the profile {path} has only AI_CPU tasks")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    for (device, name), alike in calls.groupby(["device", "call"], sort=False):
        times = alike[["total_us", "communication_us", "compute_us"]]
        if not (times["communication_us"].any() and times["compute_us"].any()):
            times = times[["total_us"]]
        table = times.set_axis([f"call {number + 1}" for number in range(len(times))])
        table.loc["median"] = times.median()
        table.loc[f"mean of the last {min(5, len(times))}"] = times.tail(5).mean()
        print(f"{name} on device {device}" if device else name)
        print(table.to_string(float_format="{:.4f}".format), end="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
