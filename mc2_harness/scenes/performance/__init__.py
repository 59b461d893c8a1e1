"""How fast is the kernel, against the cascade and against an earlier run?"""

from mc2_harness.engine.scene import SCENE_SETTINGS, Scene

# Subgroups would slow each other down, and the scene repeats its calls by itself.
_SETTINGS = tuple(name for name in SCENE_SETTINGS if name not in ("subgroups", "repeat"))

SCENES = [
    Scene(
        name,
        f"{__name__}.ranks:PerformanceRunner",
        f"{__name__}.leader:PerformanceSweep",
        purpose="performance",
        settings=_SETTINGS,
    )
    for name in ("performance", "one_hccl")
]
