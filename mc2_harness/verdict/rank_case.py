"""One row of a workbook on one rank: its inputs, and the three ways to compute its outputs."""

import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor
from typing_extensions import Self

from mc2_harness import torch_compat
from mc2_harness.cases.arithmetic import SPLIT_K, words_in
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.device import Device, Kernel, MissingEntry
from mc2_harness.devices.graph import Graph
from mc2_harness.devices.kernels import Kernels, KernelSource
from mc2_harness.errors import did_you_mean
from mc2_harness.golden.cascade import Cascade
from mc2_harness.golden.designs import declared_truth
from mc2_harness.golden.truth import Truth
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.golden.views import EVERYTHING, View
from mc2_harness.op_interface.extras import entry_of, extras_of
from mc2_harness.op_interface.loading import is_shipped
from mc2_harness.op_interface.mistakes import OperatorError
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import rounds_of, specs_of
from mc2_harness.op_interface.tracing import Traits, trace_on, traits_of
from mc2_harness.tensors.data_kinds import draw_inputs
from mc2_harness.tensors.probe import CHAIN_DEVIATION, Recipe, probe_inputs
from mc2_harness.tensors.random_inputs import Seeds, random_inputs
from mc2_harness.tensors.specs import HostInputs, Role
from mc2_harness.verdict.earlier_outputs import EarlierOutputs
from mc2_harness.verdict.uploads import FINITE_GUARD, Upload, as_values, with_gaps


@dataclass(frozen=True)
class Rank:
    """What a worker keeps from case to case."""

    device: Device
    group: Group
    """For the cascade, the truth and agreement."""
    kernel_group: Group
    """For the kernels under test. It is `group`, unless the operator needs its own communicator."""
    kernels: KernelSource
    phase: Callable[[str], None]
    """Names what the rank is doing, for the report of a hang or a crash."""
    pause_clock: Callable[[], AbstractContextManager[None]]
    """Stops the case's timeout, as for compilation."""
    graph: bool = False
    """Whether kernels run compiled."""
    earlier_outputs: EarlierOutputs = field(default_factory=EarlierOutputs)
    begin_call: Callable[[], None] = lambda: None
    """Numbers the calls of the kernel, for what they print."""


@dataclass
class _History:
    """What the calls of a case leave behind, whichever round they are in."""

    device_seconds: float = 0.0
    prepared: Any = None
    prepared_for: weakref.ref[Upload] | None = None
    graph: Graph | None = None


class RankCase:
    """Every rank must make the same calls in the same order: most of them communicate."""

    def __init__(self, operator: Operator, rank: Rank) -> None:
        self.operator = operator
        self.rank = rank
        self.device = rank.device
        self.group = rank.group
        self._rounds = [(each, specs_of(each, self.group.rank)) for each in rounds_of(operator)]
        self.specs = self._rounds[0][1]
        self.arithmetic = words_in(operator.arithmetic)
        self.kernels_called: set[str] = set()
        self.saved_inputs: HostInputs | None = None
        """Real tensors, which take the place of the case's drawn data."""
        self.strides: dict[str, tuple[int, ...]] = {}
        """Of the saved inputs that the kernel gets with gaps between their elements."""
        self.notes: list[str] = []
        self.keep_inputs: Callable[[Path, HostInputs], None] | None = None
        """Writes this rank's inputs into a folder, so that they can be replayed."""
        self._history = _History()
        self._drawn_ahead: dict[int, Future[HostInputs]] = {}

    @property
    def rounds(self) -> int:
        """How many routings its calls take."""
        return len(self._rounds)

    def in_round(self, number: int) -> Self:
        """The same case under another routing. The rounds repeat."""
        operator, specs = self._rounds[number % self.rounds]
        if operator is self.operator:
            return self
        other = copy(self)
        other.operator, other.specs, other.traits = operator, specs, self.traits
        return other

    def has_shapes_of(self, other: "RankCase") -> bool:
        """Whether the inputs of two rounds fit each other's tensors, on every rank."""
        own, others = ([(name, spec.shape) for name, spec in each.specs.items()] for each in (self, other))
        return self.rounds == 1 or not self.group.anyone(own != others)

    @property
    def device_seconds(self) -> float:
        return self._history.device_seconds

    @cached_property
    def traits(self) -> Traits:
        """Of the first round."""
        if not is_shipped(type(self.operator)):
            for operator, _ in self._rounds:
                trace_on(operator, self.group.rank)  # a golden may take other steps on this rank
        return traits_of(self.operator)

    @property
    def probe_deviation(self) -> float:
        usual = extras_of(self.operator).probe_deviation
        return min(usual, CHAIN_DEVIATION) if self.traits.chains_products else usual

    def load_entry(self) -> None:
        """Raises MissingEntry now, and not in the middle of the case, if the main kernel is missing."""
        if entry := entry_of(self.operator):
            self.find_kernel(entry)

    def draw_ahead(self, executor: Executor) -> None:
        """Starts on the first call's inputs. It does not communicate."""
        self._drawn_ahead[0] = executor.submit(self._draw, 0)

    def random_inputs(self, call: int = 0, calibrated: bool = True) -> HostInputs:
        self.rank.phase("making inputs")
        if self.saved_inputs is not None and self.operator.routing_round == 0:
            return dict(self.saved_inputs)
        drawn = self._drawn_ahead.pop(call, None)
        inputs = drawn.result() if drawn else self._draw(call)
        if calibrated and any(spec.role is Role.CALIBRATED for spec in self.specs.values()):
            inputs |= extras_of(self.operator).calibrate(
                as_values(self.specs, inputs), Truth(self.group, with_noise=False)
            )
        return inputs

    def probe_inputs(self, call: int = 1, recipe: Recipe | None = None) -> HostInputs:
        self.rank.phase("making inputs")
        recipe = replace(recipe or Recipe(self.probe_deviation), splits_k=SPLIT_K in self.arithmetic)
        seeds = self._seeds(call)
        inputs = probe_inputs(self.specs, self.traits.products, seeds, self.group.size, recipe)
        extras_of(self.operator).sharpen_probe(inputs, self.group.rank, is_gentle=recipe.has_sparse_weights)
        return self._adjusted(inputs)

    def upload(self, inputs: HostInputs, guard: int = FINITE_GUARD, with_offset: bool = True) -> Upload:
        return Upload(self.specs, inputs, self.device, guard, with_offset, self.operator.routing_round)

    def refill(self, upload: Upload, other: Upload) -> None:
        """Moves the upload into the tensors that held the other."""
        self.device.synchronize()
        upload.trade_places(other)
        self._history.prepared_for = None

    def arguments(self, upload: Upload) -> Inputs[Tensor]:
        """What the operator's `fused` takes. Only the latest that this gave may be used."""
        history = self._history
        if not history.prepared_for or history.prepared_for() is not upload:
            given = Inputs(upload.tensors, history.prepared)
            history.prepared = self.operator.prepare(given, self.eager_kernels, self.rank.kernel_group)
            history.prepared_for = weakref.ref(upload)
        return Inputs(upload.tensors, history.prepared)

    def fused(self, upload: Upload) -> dict[str, Tensor]:
        """Launches the kernel, and does not wait for it."""
        tensors = upload.for_a_call()
        tensors |= {name: with_gaps(tensors[name], strides) for name, strides in self.strides.items()}
        inputs = Inputs(tensors, self.arguments(upload).prepared)
        self.rank.begin_call()
        if not self.rank.graph:
            return self.operator.fused(inputs, self.eager_kernels, self.rank.kernel_group)
        with self._graph.required(nz=[upload.tensors[name] for name in self.specs if self.specs[name].nz]):
            kernels = Kernels(self.find_kernel, self.device.chip, self._graph.compiled)
            try:
                return self.operator.fused(inputs, kernels, self.rank.kernel_group)
            except torch_compat.graph_break() as error:
                if any(map(self.rank.kernels.promises_graph, self.kernels_called)):
                    raise
                names, reason = " or ".join(sorted(self.kernels_called)), str(error).partition("\n")[0]
                raise MissingEntry(f"{names} cannot be traced into a graph: {reason}") from error

    def compared_outputs(self, returned: object, like: Outputs) -> tuple[dict[str, Tensor], list[str]]:
        """The outputs that `like` names, and what is wrong with the length of a partly defined one."""
        op = type(self.operator)
        if not isinstance(returned, Mapping):
            raise OperatorError(
                f"{op.__name__}.fused returns a {type(returned).__name__}, expected a dict of outputs"
            )
        for name in returned.keys() - {*like, *op.opaque_outputs}:
            if returned[name] is not None:
                hint = did_you_mean(str(name), like) or " Compute it there, or name it in opaque_outputs."
                raise OperatorError(f"{op.__name__}.fused returns {name}, which its golden does not.{hint}")
        outputs, malformations = {}, []
        for name, expected in like.items():
            tensor, part = returned.get(name), expected.part
            if isinstance(tensor, Tensor) and part and tensor.shape[:1] != (part.capacity,):
                malformations.append(f"{name} has shape {list(tensor.shape)}, expected {part.capacity} rows")
            elif isinstance(tensor, Tensor):
                outputs[name] = tensor.detach()
        return outputs, malformations

    def defined_rows(self, output: Tensor, like: Value) -> Tensor:
        """Of an output on the host."""
        return output.index_select(0, like.part.rows) if like.part else output

    def cascade(self, upload: Upload, with_magnitude: bool = False, timed: bool = False) -> Outputs:
        return self.operator.golden(upload.values(), Cascade(self.group, self.device, with_magnitude, timed))

    def truth(
        self, inputs: HostInputs, view: View = EVERYTHING, with_noise: bool = True, is_probe: bool = False
    ) -> Outputs:
        self.rank.phase("truth")
        golden = partial(self.operator.golden, as_values(self.specs, inputs))
        if self.arithmetic and with_noise:
            return declared_truth(golden, self.arithmetic, self.group, view, is_probe)
        return golden(Truth(self.group, view, with_noise, is_probe))

    @contextmanager
    def on_device(self, phase: str) -> Iterator[None]:
        """Waits for what is launched inside, and counts it as device time."""
        self.rank.phase(phase)
        start = time.perf_counter()
        yield
        self.device.synchronize()
        self._history.device_seconds += time.perf_counter() - start
        self.rank.phase("checking")

    @cached_property
    def eager_kernels(self) -> Kernels:
        return Kernels(self.find_kernel, self.device.chip)

    def find_kernel(self, name: str) -> Kernel:
        """A server may lack a shipped operator's package. A plug-in's user has asked for its kernel."""
        try:
            kernel = self.rank.kernels.find(name)
        except MissingEntry as missing:
            if is_shipped(op := type(self.operator)):
                raise
            raise OperatorError(f"{op.__name__} calls kernels.{name}, but {missing}") from None
        self.kernels_called.add(name)
        return kernel

    @property
    def _graph(self) -> Graph:
        if not self._history.graph:
            with self._compiling():
                is_dynamic = self.operator.graph_type == 2
                self._history.graph = Graph(self.device, is_dynamic, self._compiling, self.group.meet)
        return self._history.graph

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """Counts neither against the timeout nor as device time."""
        self.rank.phase("compiling")
        start = time.perf_counter()
        with self.rank.pause_clock():
            yield
        self._history.device_seconds -= time.perf_counter() - start
        self.rank.phase("fused")

    def _draw(self, call: int) -> HostInputs:
        if self.operator.data == "uniform":
            return self._adjusted(random_inputs(self.specs, self._seeds(call)))
        return self._adjusted(
            draw_inputs(self.operator.data, self.specs, self._seeds(call), self.traits.headroom)
        )

    def _adjusted(self, drawn: HostInputs) -> HostInputs:
        return drawn | extras_of(self.operator).adjusted(drawn)

    def _seeds(self, call: int) -> Seeds:
        # Subgroups get different data, so that it shows if one receives what another has sent.
        return Seeds(
            (self.operator.seed or 0) + self.group.first, call, self.group.rank, self.operator.weight_same
        )
