"""Everything that decides a run. Imports no torch."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from mc2_harness.cases.case import Case
from mc2_harness.cases.cells import Raw
from mc2_harness.cases.choosing import named
from mc2_harness.devices.choice import configure_hccl, import_torch, sign_of_ascend
from mc2_harness.engine.scene import SCENE_SETTINGS, Scene
from mc2_harness.errors import InputError
from mc2_harness.launch.topology import Topology
from mc2_harness.results.record import SuitePart

if TYPE_CHECKING:
    from mc2_harness.op_interface.loading import Operators

DEFAULT_TIMEOUT = 300.0
DEFAULT_SCENE = "npu"
CELL_FLAGS = ("stress", "weight_same", "data", "subgroups", "arithmetic")

Warn = Callable[[str], None]


class CaseSource(Protocol):
    @property
    def words(self) -> tuple[str, ...]:
        """The flags that choose these cases."""

    @property
    def is_mixed(self) -> bool:
        """Whether the cases are always shuffled."""

    def cases(self, config: "RunConfig", warn: Warn) -> list[Case]: ...


@dataclass(frozen=True)
class RunConfig:
    """A field has the name of its flag."""

    scene: Scene
    source: CaseSource | None = None
    """None for a tool that makes its own cases."""
    grep: str | None = None
    plugins: tuple[str, ...] = ()
    kernels: Path | None = None

    topology: Topology = field(default_factory=Topology)
    requested_device: str = "auto"
    world_size: int | None = None
    soc: str | None = None
    ep: int = 0
    tp: int = 0
    timeout: float = DEFAULT_TIMEOUT

    weight_same: bool = False
    standard: str | None = None
    stress: int = 0
    data: str | None = None
    subgroups: int | None = None
    arithmetic: str | None = None
    seed: int | None = None
    repeat: int | None = None
    baseline: str | None = None
    time_budget: float | None = None
    smallest_effect: float | None = None

    out: Path = Path()
    junit: Path | None = None
    resume: Literal["unfinished", "failed"] | None = None
    mix: bool = False
    shard: tuple[int, int] | None = None
    fail_on_skip: bool = False
    stop_on_failure: bool = False
    show_output: bool = False
    waivers: Path | None = None
    retries: int = 0
    rerun_of: str | None = None
    label: str | None = None
    suite_part: SuitePart | None = None
    command: tuple[str, ...] = ()
    """The words after the program's name, for the record."""

    def __post_init__(self) -> None:
        for name in SCENE_SETTINGS:
            if getattr(self, name) not in (None, 0) and name not in self.scene.settings:
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} would do nothing in the scene {self.scene.name}")
        if self.data and not self.scene.checks_cells:
            raise InputError(f"--data would do nothing in the scene {self.scene.name}")
        if self.repeat == 0:
            raise InputError("--repeat 0 would run nothing")
        if self.smallest_effect and self.baseline is None:
            raise InputError("--smallest-effect needs --baseline")
        if self.kernels and not (self.kernels.is_file() and os.access(self.kernels, os.R_OK)):
            raise InputError(f"--kernels {self.kernels}: no such file, or it cannot be read")

    @cached_property
    def device(self) -> str:
        may_be_npu = self.requested_device != "cpu" and not self.scene.on_cpu
        return "npu" if may_be_npu and self._reason_for_npu else "cpu"

    @property
    def ranks_asked_for(self) -> int:
        """0 leaves it to the cases."""
        return self.topology.fixed_world_size or self.world_size or self.ep * self.tp * (self.subgroups or 1)

    @property
    def overrides(self) -> dict[str, Raw]:
        """The flags that replace the cell of the same name in every case."""
        given = {name: value for name in CELL_FLAGS if (value := getattr(self, name))}
        given |= {} if self.seed is None else {"seed": self.seed}
        # The other kinds of data are planned from the golden, which an illegal case may not have.
        return given if self.scene.checks_cells else given | {"data": "uniform"}

    @property
    def checks(self) -> dict[str, object]:
        """The flags that change what a case means. Servers, reruns and --resume must agree on them."""
        return {
            "--scene": self.scene.name,
            "--standard": self.standard,
            "--ep": self.ep,
            "--tp": self.tp,
            **{f"--{name}": getattr(self, name) for name in CELL_FLAGS},
            "--weight_same": int(self.weight_same),
            "--seed": None if self.seed is None else str(self.seed),
            "--repeat": self.repeat,
        }

    @cached_property
    def operators(self) -> "Operators":
        self.import_torch()
        from mc2_harness.op_interface.loading import load_operators

        return load_operators(self.plugins)

    def chosen_cases(self, warn: Warn) -> list[Case]:
        assert self.source is not None
        cases = self.source.cases(self, warn)
        return cases if self.grep is None else named(cases, self.grep)

    def import_torch(self) -> None:
        """Sets the device's environment first. Import whatever needs torch only after this."""
        if self.device == "npu":
            configure_hccl(self.timeout)
            self.scene.set_npu_environment(self.out)
        import_torch(self.device, self._reason_for_npu or "")

    def rerun_line(self, case: Case, ranks: int, run_ranks: int) -> str:
        """The command that runs one case again on its `ranks`."""
        flags = self.checks | {"--device": self.requested_device, "--soc": self.soc}
        flags |= {"--kernels": self.kernels, "--timeout": self.timeout}
        defaults = {"--scene": DEFAULT_SCENE, "--device": "auto", "--timeout": DEFAULT_TIMEOUT}
        if ranks != run_ranks:
            del flags["--ep"], flags["--tp"]
        given = [("--plugin", plugin) for plugin in self.plugins]
        given += [
            (flag, str(value)) for flag, value in flags.items() if value and value != defaults.get(flag)
        ]
        words = [*case.origin.flags, "--world_size", str(ranks), *(word for pair in given for word in pair)]
        return shlex.join(["mc2-test", *words])

    @property
    def _reason_for_npu(self) -> str | None:
        return "--device npu is given" if self.requested_device == "npu" else sign_of_ascend(self.soc)
