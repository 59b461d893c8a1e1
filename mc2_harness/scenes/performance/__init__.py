"""How fast is the kernel, against the cascade and against an earlier run?"""

from mc2_harness.engine.scene import SCENE_SETTINGS, Scene

SCENES = [
    Scene(
        name,
        f"{__name__}.ranks:PerformanceRunner",
        f"{__name__}.leader:PerformanceSweep",
        purpose="performance",
        settings=SCENE_SETTINGS,
    )
    for name in ("performance", "one_hccl")
]
