"""How fast is the kernel, against the cascade and against an earlier run?"""

from mc2_harness.engine.scene import SCENE_SETTINGS, Scene

# Subgroups would slow each other down.
_SETTINGS = tuple(name for name in SCENE_SETTINGS if name != "subgroups")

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
