"""Private hooks of the shipped operators: CANN's limits, established files, and the verdict's tuning."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

from mc2_harness.golden.small_ops import SmallOps
from mc2_harness.golden.values import Inputs, Value
from mc2_harness.op_interface.limits import Limit
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.saved_form import SavedForm
from mc2_harness.op_interface.space import Point
from mc2_harness.tensors.probe import DEVIATION
from mc2_harness.tensors.specs import HostInputs


class Extras(BaseModel):
    """An operator that does not inherit this has these defaults."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    limits: ClassVar[Sequence[Limit]] = ()
    """What CANN demands beside `chips` and `sizes`."""
    other_names: ClassVar[Sequence[str]] = ()
    """A workbook, or --op, may bear one of these in place of its name."""
    other_entries: ClassVar[Sequence[str]] = ()
    """Kernels that some of its cases call in place of `entry`."""
    established_rule: ClassVar[str] = "A"
    result_stem: ClassVar[str | None] = None
    """The irregular name under which the established tool writes `..._result.csv`."""
    same_weights_same_output: ClassVar[bool] = False
    """Whether --weight_same must make all ranks' outputs equal."""
    keeps_own_groups: ClassVar[bool] = False
    """Whether a row's EP and TP sizes win over --ep and --tp."""
    performance_layout: ClassVar[Literal["usual", "always_mask_rate", "always_phases", "no_matmul"]] = "usual"
    """Which columns its established performance files have."""
    fewest_shipped_cases: ClassVar[int] = 20
    """Sheet1 of its shipped workbooks is filled up to this many cases."""
    most_pair_cases: ClassVar[int] = 32
    """Keeps Sheet1 quick. `mc2-test generate` covers the pairs of options that are left."""
    has_exclusive_options: ClassVar[bool] = False
    """Whether few mixtures of its options are legal. After a failed draw, `generate` tries a plainer one."""
    traffic_options: ClassVar[Sequence[str]] = ()
    """Options that only decide which rows go where. They need not meet each kind of data."""
    least_budget_mb: ClassVar[float] = 0
    """Generated cases may be this large under any budget, since the limits allow no useful smaller one."""
    cpu_selftest_sizes: ClassVar[Mapping[str, int]] = {}
    """Below CANN's limits, where those would make the selftest slow on the cpu device."""

    @classmethod
    def fitted(cls, point: Point, budget_bytes: float) -> Point:
        """Sizes that are about within the budget, where it is slow to try larger ones."""
        return point

    @classmethod
    def first_declarations(cls) -> dict[str, Any]:
        """The class attributes from which its shipped rows were first drawn, where they have since changed.

        Rows are still drawn from these, so that they keep their numbers. Illegal ones are then replaced.
        """
        return {"limits": tuple(limit for limit in cls.limits if not limit.late)}

    def saved_form(self, rank: int, chip: str | None) -> SavedForm:
        """With the default, a case can be saved and compared, but no C++ program runs it."""
        return SavedForm()

    def chosen_entry(self) -> str | None:
        """Which of `other_entries` this row calls, if any."""
        return None

    def symbol(self, chip: str | None) -> str | None:
        """The aclnn symbol that this row's arguments reach, if not its operator's. The cpu has no chip."""
        return None

    def adjusted(self, drawn: HostInputs) -> HostInputs:
        """What replaces some drawn inputs, of any kind of data and of the probe. It does not communicate."""
        return {}

    def calibrate(self, x: Inputs[Value], ops: SmallOps) -> HostInputs:
        """The values of the CALIBRATED inputs. `ops` is the truth, so a Value's data is in float64."""
        return {}

    def sharpen_probe(self, inputs: HostInputs, rank: int, is_gentle: bool) -> None:
        """Writes into a probe the values that this operator's own faults need. It may not communicate."""

    def other_readings(self) -> Iterable[tuple[str, Operator]]:
        """Where the documents disagree: "bias" or "scale", and this row read the other way."""
        return ()

    def busiest_rank(self) -> tuple[int, int] | None:
        """Its input bytes and output elements, where routing can load any rank, not only the traced ones."""
        return None

    @property
    def probe_deviation(self) -> float:
        """How large the probe's sums are. Under coarse noise, small sums keep a lost unit visible."""
        return DEVIATION


def extras_of(operator: Operator) -> Extras:
    return operator if isinstance(operator, Extras) else Extras()


def class_extras_of(op: type[Operator]) -> type[Extras]:
    return op if issubclass(op, Extras) else Extras


def entry_of(operator: Operator) -> str:
    """The main kernel of this case. Empty if it may call any."""
    return extras_of(operator).chosen_entry() or operator.entry


def entries_of(ops: Iterable[type[Operator]]) -> set[str]:
    """The main kernels. An empty name stands for an operator that may call any."""
    return {entry for op in ops for entry in (op.entry, *class_extras_of(op).other_entries)}
