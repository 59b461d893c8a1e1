"""A kernel's call as a profile, a case file or a capture shows it. Each family turns its own into rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mc2_harness.cases.cells import CellError
from mc2_harness.cases.values import dtype
from mc2_harness.errors import InputError
from mc2_harness.op_interface.operator import Operator


class NoRow(InputError):
    """The call cannot be a case. The text says why."""


class Row(NamedTuple):
    op: type[Operator]
    cells: dict[str, object]


class SeenTensor(NamedTuple):
    shape: tuple[int, ...]
    """As it is stored, unless `transposed` is known. Then it is the shape that the maths sees."""
    dtype: str
    range: tuple[float, float] | None = None
    transposed: bool | None = None
    nz: bool = False


def plain_name(name: str) -> str:
    """The same for `x1ScaleOptional` and `x1_scale`."""
    return re.sub("[^a-z0-9]|optional$", "", name.lower())


def plain_dtype(name: str) -> str:
    """A name that we do not know stays as it is, and is refused where it is used."""
    try:
        return dtype(name)
    except CellError:
        return name.lower().removeprefix("dt_").removeprefix("torch.")


@dataclass
class SeenCall:
    """It remembers what has been read, so that nothing is left out in silence."""

    name: str
    tensors: dict[str, SeenTensor]
    settings: dict[str, Any] | None
    """None if the source shows no setting, as in a profile."""
    given_ranks: int | None = None
    outputs: dict[str, SeenTensor] = field(default_factory=dict)
    earlier: dict[object, Any] = field(default_factory=dict)
    """What readers have learnt from the other calls of the same file."""
    is_captured: bool = False
    """Whether its number of ranks and its values are known."""
    notes: list[str] = field(default_factory=list)
    was_read: set[str] = field(default_factory=set)

    def get(self, name: str) -> SeenTensor | None:
        self.was_read.add(plain_name(name))
        return self.tensors.get(self._key(name, self.tensors))

    def need(self, name: str, *axes: int) -> SeenTensor:
        """`axes` are the numbers of axes that it may have."""
        if (tensor := self.get(name)) is None:
            raise NoRow(f"it has no {name}")
        if len(tensor.shape) not in axes:
            raise NoRow(f"{name} is {list(tensor.shape)}, expected {' or '.join(map(str, axes))} axes")
        return tensor

    def put(self, name: str, tensor: SeenTensor | None) -> None:
        """Corrects the source. None: the call does not really have this tensor."""
        self.tensors.pop(self._key(name, self.tensors), None)
        self.tensors |= {} if tensor is None else {name: tensor}

    def drop(self, name: str, reason: str, changes_result: bool = True) -> None:
        if self.get(name):
            if self.is_captured and changes_result:
                raise NoRow(f"it has {name}, and {reason}")
            self.note(f"dropped {name}: {reason}")

    def setting(self, name: str, default: Any = None, matters: bool = False) -> Any:
        """With `matters`, a source that does not show it gives a note."""
        self.was_read.add(plain_name(name))
        if self.settings is None and matters:
            self.note(f"assumed {name}={default}, which the file does not show")
        value = (self.settings or {}).get(self._key(name, self.settings or {}))
        return default if value is None else value

    def settle(self, **settings: object) -> None:
        self.settings = (self.settings or {}) | settings

    def ranks(self, shown: float | None = None, needed: bool = False) -> int | None:
        """`shown` is the number that the shapes give."""
        if self.is_captured:
            return self.given_ranks
        if shown and shown == int(shown):
            if self.given_ranks not in (None, shown):
                self.note(f"its shapes need {int(shown)} ranks, not {self.given_ranks}")
            return int(shown)
        if self.given_ranks:
            self.note(f"assumed {self.given_ranks} ranks")
        elif needed:
            raise NoRow("the file does not show its number of ranks: give --world_size")
        else:
            self.note("left world_size empty: the file does not show it, and --world_size is not given")
        return self.given_ranks

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def unread(self, named: Mapping[str, object] | None) -> list[str]:
        return [name for name in named or () if plain_name(name) not in self.was_read]

    @staticmethod
    def _key(name: str, named: Mapping[str, object]) -> str:
        return next((key for key in named if plain_name(key) == plain_name(name)), name)


@dataclass(frozen=True)
class CallReader:
    """A family's module `seen` lists these in READERS."""

    names: tuple[str, ...]
    """As profiles and ATK call the operator. `aclnn` and the version may be left out."""
    inputs: tuple[str, ...]
    """In the order of a profile's shapes. With none, they are called by their numbers."""
    outputs: tuple[str, ...]
    read: Callable[[SeenCall], Row]
    entries: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The kernels whose captured calls it reads, and the arguments that they name otherwise than `inputs`."""
    from_atk: Callable[[SeenCall], None] = lambda _: None
    """Does to a case what ATK's executor does."""
    routing: tuple[str, ...] = ()
    """The arguments that say where tokens go."""
    rerouted: Callable[[Any, Sequence[Mapping[str, Any]]], Operator] = lambda operator, _: operator
    """The case under a captured routing, from each rank's values of those arguments."""


class ModelExperts(NamedTuple):
    routed: int
    top_k: int
    intermediate: int
    shared: int
    shared_intermediate: int
    """Of all shared experts together."""


class ModelStep(NamedTuple):
    """One step of a model. A family's module `seen` may turn it into rows with `model_rows`."""

    tokens: int
    """Of all ranks together."""
    dtype: str
    hidden: int
    tp: int
    ep: int
    row_parallel: Mapping[str, tuple[int, int]]
    """One rank's K and N, of each layer whose results are summed over the TP ranks."""
    column_parallel: Mapping[str, tuple[int, int]]
    """The same, of each layer whose rows are gathered first."""
    experts: ModelExperts | None
