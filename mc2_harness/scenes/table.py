"""Every scene by name. Imports no torch."""

from dataclasses import replace

from mc2_harness.engine.scene import Scene
from mc2_harness.errors import InputError, did_you_mean
from mc2_harness.scenes import determinism, dfx, performance, precision, saved

_SINGLE = [*precision.SCENES, *determinism.SCENES, *dfx.SCENES, *saved.SCENES]
# The established tool needed these names to run a range on one communicator. Here every scene does.
_RANGES = [replace(scene, name=f"one_hccl_{scene.name}") for scene in _SINGLE]
# Each of the others is another name for one of these.
DISTINCT_SCENES = [*_SINGLE, performance.SCENES[0]]

SCENES = {scene.name: scene for scene in (*_SINGLE, *performance.SCENES, *_RANGES)}


def scene_called(name: str) -> Scene:
    if name not in SCENES:
        hint = did_you_mean(name, SCENES) or f" The scenes are {', '.join(SCENES)}."
        raise InputError(f"no scene is called {name!r}.{hint}")
    return SCENES[name]
