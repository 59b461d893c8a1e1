"""Does the kernel give the same bytes for the same inputs?"""

import os
from dataclasses import replace
from pathlib import Path

from mc2_harness.engine.scene import Scene


def _make_hccl_deterministic(_: Path) -> None:
    if os.environ.get("HCCL_DETERMINISTIC", "").lower() != "strict":
        os.environ["HCCL_DETERMINISTIC"] = "true"


_EAGER = Scene(
    "determin",
    f"{__name__}.ranks:DeterminismRunner",
    purpose="determinism",
    settings=("kernels", "standard", "stress", "subgroups", "repeat"),
    set_npu_environment=_make_hccl_deterministic,
)

SCENES = [_EAGER, replace(_EAGER, name="determin_graph", graph=True)]
