"""What the engine must know of a scene. Imports no torch, so a scene names its classes as text."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mc2_harness.results.record import Purpose

# The settings of a RunConfig that count only in some scenes.
SCENE_SETTINGS = (
    "kernels",
    "standard",
    "stress",
    "subgroups",
    "repeat",
    "baseline",
    "time_budget",
    "smallest_effect",
)


@dataclass(frozen=True)
class Scene:
    name: str
    runner: str
    """The workers' part: a subclass of CaseRunner, as `module:Class`."""
    sweep: str = "mc2_harness.engine.sweep:Sweep"
    """The leader's part: Sweep or a subclass."""
    purpose: Purpose = "precision"
    """For the record and its readers."""
    settings: tuple[str, ...] = ("kernels", "standard", "stress")
    """Those of SCENE_SETTINGS that count here. The others are refused."""
    set_npu_environment: Callable[[Path], None] = lambda _: None
    """Runs before torch is imported. It is given the output folder."""
    checks_cells: bool = True
    """Without this, cells that contradict each other go on to the kernel."""
    graph: bool = False
    on_cpu: bool = False
    reads_files: bool = False
    """Its ranks connect over gloo only, which leaves HCCL's ports to the program under test."""

    @property
    def calls_kernel(self) -> bool:
        """Whether it calls the operator's Python kernel."""
        return "kernels" in self.settings
