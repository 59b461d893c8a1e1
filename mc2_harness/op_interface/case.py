"""One row of a workbook on one rank: its inputs, and the three ways to compute its outputs."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from torch import Tensor

from mc2_harness.devices.communicators import Group
from mc2_harness.devices.device import Device
from mc2_harness.devices.kernels import Kernels
from mc2_harness.op_interface.cascade import Cascade
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.truth import Truth
from mc2_harness.op_interface.uploads import Upload, as_values
from mc2_harness.op_interface.values import Inputs, Outputs
from mc2_harness.op_interface.views import EVERYTHING, View
from mc2_harness.tensors.probe import probe_inputs
from mc2_harness.tensors.random_inputs import Seeds, random_inputs
from mc2_harness.tensors.specs import HostInputs, Role


@dataclass(frozen=True)
class Rank:
    """What a worker keeps from case to case."""

    device: Device
    group: Group
    kernels: Kernels
    phase: Callable[[str], None]
    """Names what the rank is doing, for the report of a hang or a crash."""
    pause_clock: Callable[[], AbstractContextManager[None]]
    """Stops the case's timeout, as for compilation."""


class Case:
    """Every rank must make the same calls in the same order: most of them communicate."""

    def __init__(self, operator: Operator, rank: Rank, weight_same: bool = False) -> None:
        self.operator = operator
        self.rank = rank
        self.device = rank.device
        self.group = rank.group
        self.specs = {spec.name: spec for spec in operator.inputs(self.group.rank)}
        self.device_seconds = 0.0
        self._weight_same = weight_same

    def random_inputs(self, call: int = 0) -> HostInputs:
        self.rank.phase("making inputs")
        inputs = random_inputs(self.specs, self._seeds(call))
        if any(spec.role is Role.CALIBRATED for spec in self.specs.values()):
            inputs |= self.operator.calibrate(
                as_values(self.specs, inputs), Truth(self.group, with_noise=False)
            )
        return inputs

    def probe_inputs(self, call: int = 1) -> HostInputs:
        self.rank.phase("making inputs")
        return probe_inputs(self.specs, self._seeds(call), self.group.size)

    def upload(self, inputs: HostInputs) -> Upload:
        return Upload(self.specs, inputs, self.device)

    def fused(self, upload: Upload) -> dict[str, Tensor]:
        """Launches the kernel, and does not wait for it."""
        return self.operator.fused(Inputs(upload.tensors), self.rank.kernels, self.group)

    def cascade(self, upload: Upload, with_magnitude: bool = False) -> Outputs:
        return self.operator.golden(upload.values(), Cascade(self.group, self.device, with_magnitude))

    def truth(self, inputs: HostInputs, view: View = EVERYTHING, with_noise: bool = True) -> Outputs:
        self.rank.phase("truth")
        return self.operator.golden(as_values(self.specs, inputs), Truth(self.group, view, with_noise))

    @contextmanager
    def on_device(self, phase: str) -> Iterator[None]:
        """Waits for what is launched inside, and counts it as device time."""
        self.rank.phase(phase)
        start = time.perf_counter()
        yield
        self.device.synchronize()
        self.device_seconds += time.perf_counter() - start
        self.rank.phase("checking")

    def _seeds(self, call: int) -> Seeds:
        return Seeds(self.operator.seed or 0, call, self.group.rank, self._weight_same)
