"""Runs a few cases of each operator on real ranks, with one launch for each scene."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mc2_harness.cases.workbook import ILLEGAL_SHEET
from mc2_harness.cases.writer import Sheets, write_workbook
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.scene import Scene
from mc2_harness.errors import InputError
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import WORLD_SIZES
from mc2_harness.results.record import Status
from mc2_harness.tools.generate.draws import generate
from mc2_harness.tools.generate.scope import Scope
from mc2_harness.tools.generate.shipped import declared_cases
from mc2_harness.tools.python_run.process import describe, flag_words, run_command

CASES = 3
_BUDGET_MB = 1
_RANKS_WITH_GROUPS = 4


def sheets_to_run(op: type[Operator], config: RunConfig) -> Sheets:
    scope = Scope(_BUDGET_MB, config.world_size or _fewest_ranks(op), [config.soc] if config.soc else [])
    illegal = declared_cases(op, op.illegal, scope)
    return {
        "Sheet1": generate(op, CASES, scope, seed=1),
        ILLEGAL_SHEET: [cells | {"world_size": cells["world_size"] or scope.world_size} for cells in illegal],
    }


def _fewest_ranks(op: type[Operator]) -> int:
    documented = [size for sizes in op.chips.values() for size in sizes if size > 1]
    return _RANKS_WITH_GROUPS if op.uses_groups else min(documented, default=WORLD_SIZES[0])


def scene_problems(
    sheets: dict[type[Operator], Sheets], scenes: Sequence[Scene], config: RunConfig, folder: Path
) -> Iterator[tuple[str, str]]:
    """Yields an operator's name, and a problem. The workbooks and the records stay in `folder`."""
    books = {op: folder / "workbooks" / f"{op.name}.xlsx" for op in sheets}
    for op, path in books.items():
        write_workbook(path, sheets[op], op)
    for scene in scenes:
        sheet = "Sheet1" if scene.checks_cells else ILLEGAL_SHEET
        paths = [books[op] for op in sheets if sheets[op][sheet]]
        flags = {"xlsx": paths, "sheet": sheet, "scene": scene.name, "out": folder, "plugin": config.plugins}
        flags |= {"device": config.requested_device, "soc": config.soc, "timeout": config.timeout}
        flags["kernels"] = config.kernels if scene.calls_kernel else None
        try:
            run = run_command([w for flag in flags.items() for w in flag_words(*flag)]) if paths else None
        except ValueError as error:
            raise InputError(str(error)) from error
        for op in sheets:
            results = [each for each in (run.results if run else []) if each.op == op.name]
            for failure in (each for each in results if each.status is not Status.PASS):
                yield op.name, f"scene {scene.name}: {describe(failure)}"
            if not (run and sheets[op][sheet]):
                yield op.name, f"scene {scene.name} has nothing to run: declare `illegal` examples"
            elif missing := len(sheets[op][sheet]) - len(results):
                last_line = run.output.strip().rpartition("\n")[2]
                yield op.name, f"scene {scene.name}: {missing} case(s) have no result: {last_line}"
