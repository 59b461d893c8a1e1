"""Is the kernel's result right?"""

from mc2_harness.engine.scene import Scene

RUNNER = f"{__name__}.ranks:PrecisionRunner"

SCENES = [Scene("npu", RUNNER), Scene("graph", RUNNER, graph=True)]
