"""Every scene, as a combination of what is checked, how the kernel runs, and where. Imports no torch."""

from dataclasses import dataclass, replace

from mc2_harness.errors import InputError, did_you_mean
from mc2_harness.results.record import Purpose


@dataclass(frozen=True)
class Scene:
    name: str
    action: str = "precision.ranks"
    """The module of this package whose `run(case, settings)` gives the Result."""
    purpose: Purpose = "precision"
    graph: bool = False
    on_cpu: bool = False
    calls_kernel: bool = True
    """Whether it needs the operator's Python entry."""
    reads_files: bool = False
    """Its ranks meet over gloo alone, which leaves HCCL's ports to the program under test."""


_SINGLE = [
    Scene("npu"),
    Scene("cpu", "saved.reference", on_cpu=True),
    Scene("graph", graph=True),
    Scene("determin", "determinism.ranks", "determinism"),
    Scene("determin_graph", "determinism.ranks", "determinism", graph=True),
    Scene("dfx", "dfx.ranks", "dfx"),
    Scene("dfx_graph", "dfx.ranks", "dfx", graph=True),
    Scene("aclnn_golden", "saved.save", "inputs", calls_kernel=False),
    Scene("aclnn", "saved.aclnn", calls_kernel=False, reads_files=True),
    Scene("compare", "saved.compare", calls_kernel=False, reads_files=True),
    Scene("mc2_save_npu", "saved.save", "inputs"),
    Scene("mc2_save_graph", "saved.save", "inputs", graph=True),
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
