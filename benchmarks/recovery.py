"""A 50-case, 8-rank sweep with four mishaps. Target: each costs less than a start-up, beyond any timeout."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.sweeps.books import KERNELS, book, deed, plain_cases
from tests.tool import launch, records_in

TIMEOUT = 5
EXPECTED = {"hang": "TIMEOUT", "segfault": "CRASH", "kill": "CRASH", "raise_alone": "ERROR"}


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = plain_cases(46)
    for place, name in enumerate(EXPECTED, 1):
        rows.insert(10 * place, deed(name))
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--xlsx", book(Path(folder), rows), "--world_size", 8, "--kernels", KERNELS)
        start = time.monotonic()
        launch(folder, *flags, "--cases", 1, fresh=True)
        start_up = time.monotonic() - start
        launch(folder, *flags, "--timeout", TIMEOUT, fresh=True)
        records = list(records_in(folder).values())
    passes = sum(record.status == "PASS" for record in records)
    print(f"{passes} of {len(records)} cases pass; a run of one case takes {start_up:.1f} s")
    is_right = passes == len(rows) - len(EXPECTED)
    for before, record, after in zip(records, records[1:], records[2:], strict=False):
        if record.case_name in EXPECTED:
            is_right &= (record.status, record.ranks) == (EXPECTED[record.case_name], [7])
            cost = (after.finished - before.finished).total_seconds() - after.seconds.total
            cost -= TIMEOUT * (record.status == "TIMEOUT")
            verdict = f"{record.status.value} on {record.ranks}"
            print(f"{record.case_name}: {verdict}, {cost:.1f} s, or {cost / start_up:.2f} start-ups")
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
