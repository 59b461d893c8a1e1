"""Explains the error codes and Engram timeouts in CANN logs or saved console output."""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

from mc2_harness.errors import InputError
from mc2_harness.results.ascend_logs import engram
from mc2_harness.results.ascend_logs.codes import Explanation, explain, summarize
from mc2_harness.results.ascend_logs.lines import numbered_lines, parse
from mc2_harness.results.wording import name_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", metavar="LOG", nargs="+", type=Path, help="a text file, or a folder of them")
    parser.add_argument(
        "--world_size", type=int, help="the number of ranks, so that a last rank with no log is noticed"
    )


def run(args: argparse.Namespace) -> int:
    files = _files(args.logs)
    counts: Counter[Explanation] = Counter()
    examples: dict[Explanation, str] = {}
    events: list[engram.Event] = []
    for path in files:
        try:
            for number, line in numbered_lines(path):
                for explanation in [] if _is_routine(line) else explain(line):
                    counts[explanation] += 1
                    examples.setdefault(explanation, f"{path}:{number}: {summarize(line)}")
            events += engram.events(line for _, line in numbered_lines(path))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
    highest_rank = max((event.rank or 0 for event in events), default=0)
    if args.world_size is not None and args.world_size <= highest_rank:
        raise InputError(
            f"--world_size {args.world_size} is too small: the logs go up to rank {highest_rank}"
        )
    for explanation in sorted(counts, key=Explanation.order):
        print(f"{explanation.code} ({explanation.cause}): {explanation.sentence}")
        print(f"    {counts[explanation]} line(s), first at {examples[explanation]}")
    if events:
        _print_engram(events, args.world_size)
    if not counts and not events:
        print(f"No known error in {len(files)} file(s).")
    return 0


def _files(paths: list[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        files += sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return list(dict.fromkeys(files))


def _is_routine(text: str) -> bool:
    line = parse(text)
    return line is not None and line.level != "ERROR"


def _print_engram(events: list[engram.Event], world_size: int | None) -> None:
    ranks_by_description = defaultdict(set)
    for event in events:
        ranks_by_description[event.description].add(event.rank)
    for description, ranks in ranks_by_description.items():
        known = [rank for rank in ranks if rank is not None]
        print(f"Engram, {name_ranks(known) if known else 'rank unknown'}: {description}")
    culprit = engram.likely_culprit(events, world_size)
    suspects = name_ranks(culprit.ranks) if culprit.ranks else "none stands out"
    print(f"Likely culprit: {suspects} ({culprit.reason})")
