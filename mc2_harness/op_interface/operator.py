"""What an operator declares. Its class is the operator; an instance is one row of its workbook."""

import importlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, ClassVar

from torch import Tensor

from mc2_harness.cases.columns import Columns
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.errors import InputError, did_you_mean
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.space import Example, Point, Size
from mc2_harness.tensors.specs import Role, TensorSpec


class Operator(Columns):
    name: ClassVar[str]
    entry: ClassVar[str]
    """The name of the kernel that `fused` calls."""
    chips: ClassVar[Mapping[str, Sequence[int]]]
    """The world sizes that each chip is documented to take."""
    uses_groups: ClassVar[bool] = False
    """Whether EP and TP sizes mean anything to it."""
    gathers_rows: ClassVar[bool] = False
    """Whether it multiplies every rank's rows, and not only as many as it holds."""
    linear_in_columns: ClassVar[bool] = False
    """Whether each output column depends linearly on that column of the weight and addends, and no other."""

    sizes: ClassVar[Mapping[str, Size]] = {}
    options: ClassVar[Mapping[str, Sequence[object]]] = {}
    """The values of each option, plainest first."""
    examples: ClassVar[Sequence[Example]] = ()
    """Small cases that its workbook's Sheet1 starts with."""
    models: ClassVar[Sequence[Example]] = ()
    illegal: ClassVar[Sequence[Example]] = ()

    @abstractmethod
    def inputs(self, rank: int) -> Iterable[TensorSpec]:
        """As the cells give them, even if they make no sense: DFX scenes skip `check`."""

    @abstractmethod
    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs: ...

    @abstractmethod
    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]: ...

    @classmethod
    @abstractmethod
    def cells(cls, point: Point) -> dict[str, object]:
        """The row of a point, without case_name, world_size and seed."""

    @abstractmethod
    def point(self) -> Point:
        """The sizes and options of a row that passed `check`: the inverse of `cells`."""

    def check(self) -> None:
        """Raises ColumnError if the cells contradict each other or the number of ranks."""

    def prepare(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> Any:
        """What `fused` finds as `x.prepared`: made outside graphs and timing, whenever the inputs change.

        Here `x.prepared` is what this gave for the case's previous inputs, or None.
        """
        return None

    def runs_on(self, chip: str) -> bool:
        """Whether this row's mode is documented for a chip of `chips`."""
        return True

    def warnings(self) -> Iterator[str]:
        """What lies outside CANN's documented limits."""
        point = self.point()
        yield from filter(None, (size.objection(name, point[name]) for name, size in self.sizes.items()))

    @property
    def ranks(self) -> int:
        assert self.world_size is not None, "place the row first"
        return self.world_size

    def workload(self) -> tuple[int, int, int]:
        """Roughly, per rank: input bytes on the host, output elements, and multiplications."""
        specs = list(self.inputs(0))
        outputs = sum(prod(spec.shape) for spec in specs if spec.role is Role.DATA)
        multiplications = 0
        for left in (spec for spec in specs if spec.role is Role.LEFT):
            right = next(spec for spec in specs if spec.role is Role.RIGHT and spec.product == left.product)
            elements = prod((*left.shape[:-1], *right.shape[-1:])) * (self.ranks if self.gathers_rows else 1)
            outputs += elements
            multiplications += elements * prod(left.shape[-1:])
        return sum(prod(spec.shape) * spec.format.host.itemsize for spec in specs), outputs, multiplications


Operators = Mapping[str, type[Operator]]


def load_operators(package: str) -> Operators:
    """Those of a package whose `registry` module has an `operators()` function."""
    operators: Operators = importlib.import_module(f"{package}.registry").operators()
    return operators


def operator_called(name: str, operators: Operators) -> type[Operator]:
    if name not in operators:
        hint = did_you_mean(name, operators) or " `mc2-test ops` lists them."
        raise InputError(f"no operator is called {name!r}.{hint}")
    return operators[name]
