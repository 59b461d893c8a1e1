"""What an operator's author writes. The class is the operator, and an instance is one case of it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import PrivateAttr
from torch import Tensor

from mc2_harness.cases.columns import Columns
from mc2_harness.devices.communicators import Group
from mc2_harness.devices.kernels import Kernels
from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Outputs, Value
from mc2_harness.op_interface.pairs import Pairs
from mc2_harness.op_interface.parameters import Choice
from mc2_harness.op_interface.space import Example, Point, Size
from mc2_harness.tensors.specs import TensorSpec


class Operator(Columns):
    """Subclass it, declare the parameters as fields, and write `inputs`, `golden` and `fused`."""

    name: ClassVar[str]
    """Set by `register`."""
    entry: ClassVar[str] = ""
    """The name of the main kernel, if it should be looked up before a case starts."""
    chips: ClassVar[Mapping[str, Sequence[int]]] = {}
    """The world sizes that each chip is documented to take. Empty: any chip and any size."""
    uses_groups: ClassVar[bool] = False
    """Whether EP and TP sizes mean anything to it."""
    own_communicator: ClassVar[bool] = False
    """Whether its kernels need a communicator that carries nothing else."""
    opaque_outputs: ClassVar[Sequence[str]] = ()
    """Outputs that `fused` returns and nothing compares."""
    changes_routing: ClassVar[bool] = False
    """Whether its ids, masks or counts depend on `routing_round`, and so differ between a case's calls."""

    sizes: ClassVar[Mapping[str, Size]] = {}
    """Filled from the `size` fields."""
    options: ClassVar[Mapping[str, Sequence[object]]] = {}
    """Filled from the `choice` fields."""
    examples: ClassVar[Sequence[Example]] = ()
    """Small cases that its workbook's Sheet1 starts with."""
    models: ClassVar[Sequence[Example]] = ()
    illegal: ClassVar[Sequence[Example]] = ()

    @abstractmethod
    def inputs(self, rank: int) -> Iterable[TensorSpec]:
        """This rank's input tensors. DFX scenes call it without `check`, so the sizes may be illegal."""

    @abstractmethod
    def golden(self, x: Inputs[Value], ops: SmallOps) -> Outputs:
        """The outputs by name, computed from the inputs with the steps of `ops` alone."""

    @abstractmethod
    def fused(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> dict[str, Tensor]:
        """Calls the kernels under test, and returns their outputs under the golden's names."""

    def check(self) -> None:
        """Raises ColumnError if the cells contradict each other or the number of ranks."""

    def prepare(self, x: Inputs[Tensor], kernels: Kernels, group: Group) -> Any:
        """What `fused` finds as `x.prepared`: made outside graphs and timing, whenever the inputs change.

        Here `x.prepared` is what this gave for the case's previous inputs, or None.
        """
        return None

    def pairs(self, rank: int) -> Pairs | None:
        """If its tokens choose experts: with this, a failure names them, and the selftest misroutes them."""
        return None

    def buffer_bytes(self, chip: str) -> int:
        """What HCCL_BUFFSIZE must cover on a chip of `chips`. The sizes may be illegal, as in `inputs`."""
        return 0

    def runs_on(self, chip: str) -> bool:
        """Whether this case's mode is documented for a chip of `chips`."""
        return True

    def warnings(self) -> Iterator[str]:
        """What lies outside the documented limits."""
        point = self.point()
        yield from filter(None, (size.objection(name, point[name]) for name, size in self.sizes.items()))

    @classmethod
    def cells(cls, point: Point) -> dict[str, object]:
        """The row of a point, without case_name, world_size and seed."""
        return {name: point[name] for name in (*cls.sizes, *cls.options)}

    def point(self) -> Point:
        """The sizes and options of a case that passed `check`: the inverse of `cells`."""
        return {name: getattr(self, name) for name in (*self.sizes, *self.options)}

    @property
    def ranks(self) -> int:
        """The number of ranks that this case runs on."""
        assert self.world_size is not None, "place the case first"
        return self.world_size

    @property
    def routing_round(self) -> int:
        """0, 1 or 2. With `changes_routing`, each round is another object, with the same cells."""
        return self._routing_round

    def __init_subclass__(cls, **keywords: Any) -> None:
        # Loading reports these. An exception here would stop the other operators of the file.
        annotations = vars(cls).get("__annotations__", {})
        cls.__reserved_fields__ = [
            name for name, kind in annotations.items() if _is_reserved(name) and "ClassVar" not in str(kind)
        ]
        super().__init_subclass__(**keywords)

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        marks = [(name, mark) for name, field in cls.model_fields.items() for mark in field.metadata]
        cls.sizes = {**cls.sizes, **{name: mark for name, mark in marks if isinstance(mark, Size)}}
        cls.options = {
            **cls.options,
            **{name: mark.values for name, mark in marks if isinstance(mark, Choice)},
        }

    __reserved_fields__: ClassVar[Sequence[str]] = ()
    _routing_round: int = PrivateAttr(0)


def _is_reserved(name: str) -> bool:
    return name == "name" or name in Columns.model_fields or (name[0] != "_" and name in dir(Operator))
