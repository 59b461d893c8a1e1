"""What the flags decide for every case of a run. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from mc2_harness.scenes.table import SCENES, Scene


@dataclass(frozen=True)
class Settings:
    device: str
    scene: Scene = SCENES["npu"]
    out: Path = Path()
    timeout: float = 300
    soc: str | None = None
    kernels: Path | None = None
    weight_same: bool = False
    standard: str | None = None
    stress: int = 0
    case_folder: Path | None = None
    """Where the case in hand may keep evidence. It does not exist yet."""
