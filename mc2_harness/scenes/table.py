"""Every scene, as a combination of what is checked, how the kernel runs, and where. Imports no torch."""

from dataclasses import dataclass, replace

from mc2_harness.cases.errors import InputError, did_you_mean
from mc2_harness.results.record import Purpose


@dataclass(frozen=True)
class Scene:
    name: str
    action: str = "precision"
    """The module of this package whose `run(case, settings)` gives the Result."""
    purpose: Purpose = "precision"
    graph: bool = False
    on_cpu: bool = False


_SINGLE = [
    Scene("npu"),
    Scene("cpu", on_cpu=True),
]
# The established tool needed these names to run a range on one communicator. Here every scene does.
_RANGES = [replace(scene, name=f"one_hccl_{scene.name}") for scene in _SINGLE]

_TIMED = [Scene(name, purpose="performance") for name in ("performance", "one_hccl")]

SCENES = {scene.name: scene for scene in (*_SINGLE, *_TIMED, *_RANGES)}


def scene_called(name: str) -> Scene:
    if name not in SCENES:
        hint = did_you_mean(name, SCENES) or f" The scenes are {', '.join(SCENES)}."
        raise InputError(f"no scene is called {name!r}.{hint}")
    return SCENES[name]
