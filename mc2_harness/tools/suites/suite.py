"""A suite file, and the tasks and groups that it gives on one chip."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from os.path import normpath
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from mc2_harness.cases.names import operator_name
from mc2_harness.cases.unread import about_unread_files, unread_columns
from mc2_harness.cases.workbook import find_workbooks, read_sheet
from mc2_harness.devices.choice import CHIPS
from mc2_harness.engine.planned import Planned, operator_of_workbook, parse
from mc2_harness.engine.shards import estimated_cost, shard_of
from mc2_harness.errors import InputError, did_you_mean
from mc2_harness.op_interface.loading import Operators, operator_called
from mc2_harness.results.plans import digest_of
from mc2_harness.results.record import Result, Status, SuitePart
from mc2_harness.results.waiver_file import read_waivers
from mc2_harness.scenes.table import scene_called

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_PIECES = 1000
_FILE_FLAGS = ("--kernels", "--plugin", "--baseline", "--waivers")
_Words = Annotated[list[str], Field(min_length=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Sweeps(_Strict):
    """Each of these workbooks' sheets, in each of these scenes."""

    workbooks: _Words
    sheets: _Words = ["Sheet1"]
    scenes: _Words = ["npu"]
    flags: list[str] = []


class ChipSuite(_Strict):
    sweeps: list[Sweeps]
    pieces: dict[str, Annotated[int, Field(ge=1, le=MOST_PIECES)]] = {}


@dataclass
class SuiteTask:
    """An operator, or one piece of it."""

    name: str
    runs: list[tuple[Path, tuple[str, ...]]] = field(default_factory=list)
    """A workbook, and the flags to run it with."""
    cases: int = 0
    cost: int = 0
    content: list[object] = field(default_factory=list)
    """What it runs, without the paths that differ between servers."""


def read_suite(path: Path) -> dict[str, ChipSuite]:
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
        waivers = content.pop("waivers", None)
        suite = TypeAdapter(dict[str, ChipSuite]).validate_python(content)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        # A misspelt key also leaves one missing, and is the more telling of the two.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise InputError(f"{path}, {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    if not suite:
        raise InputError(f"{path} lists no chip")
    for chip in suite:
        if chip not in CHIPS:
            raise InputError(f"{path}: no chip is called {chip!r}.{did_you_mean(chip, CHIPS)}")
    if waivers is not None:
        _add_waivers(suite, waivers, path)
    return suite


def _add_waivers(suite: dict[str, ChipSuite], file: object, path: Path) -> None:
    if not isinstance(file, str):
        raise InputError(f"{path}, waivers: expected the name of a file")
    read_waivers(path.parent / file)
    for chip in suite.values():
        for sweeps in chip.sweeps:
            sweeps.flags = ["--waivers", file, *sweeps.flags]


def tasks_of(
    chip: str, suite: ChipSuite, folder: Path, operators: Operators, warn: Callable[[str], object]
) -> list[SuiteTask]:
    """Sorted as text, as CANN's CI sorts them. `folder` is the suite file's."""
    for name in suite.pieces:
        if not operators.problem_of(name):
            operator_called(name, operators)
    tasks: dict[str, SuiteTask] = {}
    for sweeps in suite.sweeps:
        scenes = [scene_called(scene).name for scene in sweeps.scenes]
        for path, sheet, cases in _sheets(chip, sweeps, folder, operators, warn):
            op = cases[0].given.op
            pieces = suite.pieces.get(op, 1)
            # A short sheet leaves the last pieces out, so that no run is empty.
            count = min(pieces, len(cases))
            for index in range(count):
                name = f"{op},{pieces}-{index}" if pieces > 1 else op
                task, own = tasks.setdefault(name, SuiteTask(name)), shard_of(cases, index, count)
                flags = [*flags_of(sweeps, folder), *["--shard", f"{index}/{count}"] * (count > 1)]
                task.runs += [(path, ("--sheet", sheet, "--scene", scene, *flags)) for scene in scenes]
                task.content += [name, sheet, scenes, sweeps.flags, [case.given.fingerprint for case in own]]
                task.cases += len(own) * len(scenes)
                task.cost += sum(map(estimated_cost, own)) * len(scenes)
    if not tasks:
        raise InputError(f"the suite has no case of an operator that is documented for {chip}")
    return [tasks[name] for name in sorted(tasks)]


def dealt(tasks: Sequence[SuiteTask], groups: int) -> list[Sequence[SuiteTask]]:
    return [tasks[group::groups] for group in range(groups)]


def flags_of(sweeps: Sweeps, folder: Path) -> list[str]:
    """A file that a flag reads is looked for beside the suite, and then in the working folder."""
    words = [
        part for word in sweeps.flags for part in (word.split("=", 1) if word.startswith("--") else [word])
    ]
    return [
        normpath(folder / word) if flag in _FILE_FLAGS and (folder / word).exists() else word
        for flag, word in pairwise(["", *words])
    ]


def plugins_of(suite: ChipSuite, folder: Path) -> list[str]:
    pairs = (pair for sweeps in suite.sweeps for pair in pairwise(flags_of(sweeps, folder)))
    return [word for flag, word in pairs if flag == "--plugin"]


def commands_of(chip: str, groups: Sequence[Sequence[SuiteTask]]) -> list[list[list[str]]]:
    """For each group, the arguments of each sweep. They say which part of the suite the sweep is."""
    digest = digest_of(ascii([chip, [[task.content for task in group] for group in groups]]).encode())
    by_group, used = list(map(_sweeps_of, groups)), sum(map(bool, groups))

    def part(group: int, sweep: int) -> str:
        return str(
            SuitePart(digest=digest, group=group, groups=used, sweep=sweep, sweeps=len(by_group[group]))
        )

    return [
        [["--suite-part", part(group, sweep), *words] for sweep, words in enumerate(sweeps, 1)]
        for group, sweeps in enumerate(by_group)
    ]


def _sweeps_of(tasks: Sequence[SuiteTask]) -> list[list[str]]:
    """Whole operators share one where they can, to start ranks less often."""
    workbooks: dict[tuple[Path | None, tuple[str, ...]], list[str]] = defaultdict(list)
    for path, flags in (run for task in tasks for run in task.runs):
        workbooks[path if "--shard" in flags else None, flags].append(str(path))
    return [["--xlsx", *paths, *flags] for (_, flags), paths in workbooks.items()]


def _sheets(
    chip: str, sweeps: Sweeps, folder: Path, operators: Operators, warn: Callable[[str], object]
) -> Iterator[tuple[Path, str, list[Planned]]]:
    """Those that have cases. A folder gives only the operators that are documented for the chip."""
    named = [Path(normpath(folder / name)) for name in sweeps.workbooks]
    for warning in about_unread_files(named, operators, operators.may_have):
        warn(warning)
    for path in dict.fromkeys(find_workbooks(named, operators.may_have)):
        if problem := operators.problem_of(operator_name(path)):
            # The sweep records these cases as errors.
            error = Result(status=Status.ERROR, message=problem)
            for sheet in sweeps.sheets:
                if cases := read_sheet(path, sheet).cases:
                    yield path, sheet, [Planned(case, early_result=error) for case in cases]
            continue
        op = operator_of_workbook(path, operators)
        if chip in (op.chips or CHIPS) or path in named:
            for sheet in sweeps.sheets:
                found = read_sheet(path, sheet)
                for warning in found.warnings + unread_columns(found.cases, op):
                    warn(warning)
                if found.cases:
                    yield path, sheet, [parse(op, row) for row in found.cases]
