"""The whole suite: the declarations first, then the scenes for the operators that have no problem so far."""

from collections.abc import Sequence
from pathlib import Path

from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.scene import Scene
from mc2_harness.errors import InputError
from mc2_harness.op_interface.loading import is_shipped, operator_called
from mc2_harness.tools.conformance.declarations import declaration_problems
from mc2_harness.tools.conformance.runs import scene_problems, sheets_to_run


def conform(
    names: Sequence[str], scenes: Sequence[Scene], config: RunConfig, folder: Path
) -> dict[str, list[str]]:
    """The problems of each operator, and of each plug-in that does not load."""
    operators, problems, sheets = config.operators, dict[str, list[str]](), {}
    for name in names or _default_names(config):
        if problem := operators.problem_of(name):
            problems[name] = [problem]
            continue
        op = operator_called(name, operators)
        problems[name] = list(dict.fromkeys(declaration_problems(op)))
        if scenes and not problems[name]:
            try:
                sheets[op] = sheets_to_run(op, config)
            except InputError as error:
                problems[name].append(str(error))
    for name, problem in scene_problems(sheets, scenes, config, folder):
        problems[name].append(problem)
    return problems


def _default_names(config: RunConfig) -> list[str]:
    """With --plugin, those that are not shipped. With --soc, those that are documented for the chip."""
    usable = [
        name
        for name, op in config.operators.items()
        if not (config.plugins and is_shipped(op)) and (not op.chips or config.soc in (None, *op.chips))
    ]
    if not (names := [*usable, *config.operators.problems]):
        raise InputError("there is no operator to check: name one, or check --plugin and --soc")
    return names
