"""The doctor's steps, in their order. Imports no torch, so a step names its function as text."""

import pkgutil
from collections.abc import Callable, Sequence

from mc2_harness.engine.config import DEFAULT_SCENE
from mc2_harness.errors import InputError, did_you_mean
from mc2_harness.scenes.table import DISTINCT_SCENES
from mc2_harness.tools.doctor.checkup import Checkup, Suspect
from mc2_harness.tools.doctor.install import check_cann, check_install
from mc2_harness.tools.doctor.runner import Step

INSTALL, OPERATORS = "install", "operators"
# The scenes that read files, and the scenes that write those files.
SAVED_BY = {"compare": "mc2_save_npu", "aclnn": "aclnn_golden"}


def _later(function: str, *arguments: object) -> Callable[[Checkup], None]:
    return lambda checkup: pkgutil.resolve_name(f"{__package__}.{function}")(checkup, *arguments)


def all_steps(device: str) -> list[Step]:
    """The scenes that compile or build come last, so a slow server leaves out only those."""
    on_npu = [
        Step("cann", check_cann, INSTALL, Suspect.INSTALL),
        Step("cards", _later("cards:check_cards"), "cann", Suspect.INSTALL),
    ]
    first = [Step(INSTALL, check_install, None, Suspect.INSTALL), *(on_npu if device == "npu" else [])]
    scenes = sorted(
        DISTINCT_SCENES, key=lambda scene: (scene.name == "aclnn", scene.graph, scene.reads_files)
    )
    return [
        *first,
        Step("collectives", _later("communication:check_collectives"), first[-1].name, Suspect.INSTALL),
        Step("arithmetic", _later("arithmetic:check_arithmetic"), first[-1].name, Suspect.INSTALL),
        Step(OPERATORS, _later("sweeps:check_operators"), "collectives", share=0.75),
        Step("selftest", _later("sweeps:check_verdict"), "collectives"),
        Step("recovery", _later("communication:check_recovery"), "collectives", Suspect.INSTALL),
        *(
            Step(
                scene.name,
                _later("sweeps:check_scene", scene),
                INSTALL if scene.on_cpu else SAVED_BY.get(scene.name, "collectives"),
            )
            for scene in scenes
            if scene.name != DEFAULT_SCENE
        ),
    ]


def chosen_steps(names: Sequence[str], device: str) -> list[Step]:
    """Those that are named and those that they need, or else all."""
    steps = {step.name: step for step in all_steps(device)}
    for name in (name for name in names if name not in steps):
        hint = did_you_mean(name, steps) or f" Its steps are {', '.join(steps)}."
        raise InputError(f"the {device} device has no step {name!r}.{hint}")
    wanted: set[str | None] = {*(names or steps)}
    for step in reversed(steps.values()):
        if step.name in wanted:
            wanted.add(step.needs)
    return [step for step in steps.values() if step.name in wanted]
