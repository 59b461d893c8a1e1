"""A sweep whose flags are refused must not leave an earlier run's results looking like its own."""

import argparse
import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mc2_harness.cli.terminal import speaks_for_server
from mc2_harness.errors import InputError
from mc2_harness.results.csv_files import CsvFiles
from mc2_harness.results.exit_status import NOTHING_RAN
from mc2_harness.results.junit import junit_before_run
from mc2_harness.results.record import RunInfo
from mc2_harness.results.run_writer import RunWriter
from mc2_harness.results.store import RUNS


def record_refusal(words: Sequence[str], error: InputError) -> None:
    """The flags may not parse, so only those that name the outputs are read."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--out", type=Path, nargs="?", default=Path(), const=Path())
    parser.add_argument("--junit", type=Path, nargs="?")
    args = parser.parse_known_args([word for word in words if not word.startswith("--=")])[0]
    if not speaks_for_server():
        return
    # The refusal is what the user must see, also if these cannot be written.
    with suppress(InputError):
        if args.junit:
            junit_before_run(args.junit)
    with suppress(InputError):
        if (args.out / RUNS).is_dir():
            # The words are left out, since one of them may be a password.
            info = RunInfo(command=["mc2-test"], host=platform.node(), scene="", device="", world_size=0)
            with RunWriter.create(
                args.out, info, CsvFiles(args.out, cpu_apart=False, legacy_stems={})
            ) as run:
                run.update(error=str(error), exit_status=NOTHING_RAN)
