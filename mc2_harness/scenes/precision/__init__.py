"""Is the kernel's result right?"""

from mc2_harness.engine.scene import Scene

RUNNER = f"{__name__}.ranks:PrecisionRunner"

SETTINGS = ("kernels", "standard", "stress", "subgroups", "repeat")

SCENES = [Scene("npu", RUNNER, settings=SETTINGS), Scene("graph", RUNNER, settings=SETTINGS, graph=True)]
