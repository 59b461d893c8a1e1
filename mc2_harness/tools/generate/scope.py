"""Which cases are wanted: how large, on how many ranks, and for which chips."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.objections import of_chip, of_every_chip
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.points import Cells, legal
from mc2_harness.op_interface.tracing import traits_of

TALL_CASE_MB = 48
_OUTPUT_BYTES = 2
# A float64 reference of every element takes about as long as moving this many bytes.
_FULLY_JUDGED_BYTES = 32


@dataclass(frozen=True)
class Scope:
    budget_mb: float = 16
    """For one rank's inputs and outputs."""
    world_size: int | None = None
    """None leaves the cell empty wherever the other cells allow it."""
    chips: Sequence[str] = ()
    """Each case is documented for one of these. Empty: any of the operator's."""
    tall_budget_mb: float = 0
    """For the few cases with very many rows. 0: as for the others."""
    cann: str | None = None
    """The release whose limits count. None stands for the newest."""

    @property
    def for_tall(self) -> "Scope":
        return replace(self, budget_mb=self.tall_budget_mb or self.budget_mb)

    def budget_bytes(self, op: type[Operator]) -> float:
        return max(self.budget_mb, class_extras_of(op).least_budget_mb) * 2**20

    def affords(self, operator: Operator) -> bool:
        input_bytes, outputs, _ = traits_of(operator).workload
        return input_bytes + _OUTPUT_BYTES * outputs <= self.budget_bytes(type(operator))

    def affords_tall(self, operator: Operator) -> bool:
        input_bytes, outputs, _ = traits_of(operator).workload
        is_cheap = traits_of(operator).linear_in_columns or traits_of(operator).only_moves
        each = _OUTPUT_BYTES if is_cheap else _FULLY_JUDGED_BYTES
        return input_bytes + each * outputs <= self.for_tall.budget_mb * 2**20

    def targets(self, op: type[Operator]) -> list[Target]:
        return [Target(chip, self.cann) for chip in self.chips or op.chips] or [Target(cann=self.cann)]

    def takes(self, operator: Operator, any_ranks: bool = False) -> bool:
        """Whether one of the chips has this row's mode and its number of ranks."""
        any_ranks = any_ranks or operator.uses_groups
        return any(not any(of_chip(operator, each, any_ranks)) for each in self.targets(type(operator)))

    def allows(self, operator: Operator | None) -> bool:
        """Whether it is legal and within the limits, on whatever number of ranks."""
        return (
            operator is not None
            and not any(of_every_chip(operator, Target(cann=self.cann)))
            and self.takes(operator, any_ranks=True)
        )

    def fits(self, op: type[Operator], cells: Cells, world_sizes: Iterable[int]) -> bool:
        """Whether it is legal, and within the budget and the limits, in a run of each of these sizes."""
        placed = (legal(op, cells, ranks) for ranks in world_sizes)
        return all(each and self.affords(each) and self.allows(each) for each in placed)
