"""One wrong output of one call, and the means to question it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mc2_harness.golden.noise import Noise
from mc2_harness.golden.values import Value
from mc2_harness.results.record import Fault
from mc2_harness.tensors.alterations import ROWS, TERMS, zeroed
from mc2_harness.tensors.probe import Recipe
from mc2_harness.tensors.specs import HostInputs, Role
from mc2_harness.verdict.call_checks import CallCheck, check_call
from mc2_harness.verdict.calls import Call, call_in_a_row, run_cascade
from mc2_harness.verdict.rank_case import RankCase
from mc2_harness.verdict.thresholds import ELEMENT_UNITS
from mc2_harness.verdict.uploads import FINITE_GUARD

Finding = tuple[Fault, str]
Hypothesis = tuple[Finding, HostInputs]

# Fewer wrong elements can agree with a hypothesis by chance.
ENOUGH_ELEMENTS = 6
# A cause must account for most of the error.
_UNEXPLAINED_SHARE = 0.6
# Far from the numbers of the verdict's and the stress test's calls.
_SPARE_CALL = 1 << 30


class Inquiry:
    """Every rank holds one and makes the same calls on it, also the ranks whose output is right."""

    def __init__(self, case: RankCase, checked: CallCheck, name: str) -> None:
        case = case.in_round(checked.call.routing_round)
        self.case, self.checked, self.name = case, checked, name
        self.group, self.specs, self.inputs = case.group, case.specs, checked.call.inputs
        self._terms: dict[tuple[Role, ...], list[Tensor]] = {}
        self.repeats = 0
        """How many more calls on these inputs are known to have given the same wrong elements."""
        self.format = checked.truth[name].format
        comparison = checked.comparisons[name]
        self.is_wrong = comparison.failed
        self.actual, self.expected = comparison.actual.double(), comparison.expected.double()
        self.unit = torch.zeros_like(self.expected) if comparison.unit is None else comparison.unit
        self.finite = self.actual.isfinite() & self.expected.isfinite()
        # A failure on the whole singles out no element.
        everywhere = self.finite if comparison.objection else torch.zeros_like(self.finite)
        self.wrong = everywhere if comparison.wrong is None else comparison.wrong

    @classmethod
    def of_first_wrong_output(cls, case: RankCase, checked: CallCheck) -> "Inquiry | None":
        if case.group.anyone(bool(checked.malformations)):
            return None
        wrong = (name for name, each in checked.comparisons.items() if case.group.anyone(each.failed))
        return next((cls(case, checked, name) for name in wrong), None)

    def agree(self, finding: Finding | None) -> Finding | None:
        """The first wrong rank's finding, if every wrong rank names the same fault."""
        findings = [found for wrong, found in self.group.share([self.is_wrong, finding]) if wrong]
        if not all(found and found[0] == findings[0][0] for found in findings):
            return None
        return findings[0][0], findings[0][1]

    def explains(self, values: Tensor, tolerance: Tensor, where: Tensor) -> bool:
        """Whether the output equals these values there, and they are much nearer to it than the truth is."""
        where = where & self.finite
        residual, error = (self.actual - values)[where], (self.actual - self.expected)[where]
        return (
            int((self.wrong & where).sum()) >= ENOUGH_ELEMENTS
            and bool((residual.abs() <= tolerance[where]).all())
            and bool(residual.norm() <= _UNEXPLAINED_SHARE * error.norm())
        )

    def is_reproduced_by(self, other: Value) -> bool:
        """Whether the wrong elements are right for another truth."""
        unit = Noise(*other.layers).unit if other.layers else torch.zeros_like(self.unit)
        if other.data.shape != self.actual.shape:
            return False
        return self.explains(other.data.double(), ELEMENT_UNITS * unit, self.wrong)

    def first_reproducing(self, hypotheses: Iterable[Hypothesis]) -> Finding | None:
        """Recomputes the truth from each set of inputs. Ranks may be explained by different ones."""
        own = None
        for finding, inputs in hypotheses:
            truth = self.case.truth(inputs, self.checked.view)[self.name]
            if own is None and self.is_reproduced_by(truth):
                own = finding
            if not self.group.anyone(self.is_wrong and own is None):
                break
        return self.agree(own)

    def truth_of(self, inputs: HostInputs) -> Tensor:
        return self.case.truth(inputs, self.checked.view, with_noise=False)[self.name].data.double()

    @property
    def rank_terms(self) -> list[Tensor]:
        """What each rank's rows bring to this rank's output, without addends."""
        return self._contributions((Role.ADDEND,))

    @property
    def rank_addends(self) -> list[Tensor]:
        return self._contributions(ROWS) if self.has(Role.ADDEND) else []

    def _contributions(self, left_out: tuple[Role, ...]) -> list[Tensor]:
        if left_out not in self._terms:
            own, silent = (zeroed(self.specs, self.inputs, roles) for roles in (left_out, TERMS))
            ranks = range(self.group.size)
            self._terms[left_out] = [
                self.truth_of(own if rank == self.group.rank else silent) for rank in ranks
            ]
        return self._terms[left_out]

    def has(self, role: Role) -> bool:
        return any(spec.role is role for spec in self.specs.values())

    @property
    def addends(self) -> str:
        """Such as "bias or x3"."""
        return " or ".join(name for name, spec in self.specs.items() if spec.role is Role.ADDEND)

    def in_view(self, call: Call) -> Tensor:
        """Another call's output, as `actual` holds this one's. All NaN if it is malformed."""
        output, own = call.outputs.get(self.name), self.checked.call.outputs[self.name]
        if output is None or (output.shape, output.dtype) != (own.shape, own.dtype):
            return torch.full_like(self.actual, torch.nan)
        values = self.format.decode(output.contiguous())
        return values.double() if self.checked.truth[self.name].is_copy else self.checked.view(values)

    def call_with(self, inputs: HostInputs, guard: int = FINITE_GUARD, with_offset: bool = True) -> Call:
        assert self.checked.call.cascade is not None
        upload = self.case.upload(inputs, guard, with_offset)
        return call_in_a_row(self.case, [upload], self.checked.call.cascade)[0]

    def is_unchanged_by(self, inputs: HostInputs, with_offset: bool = True) -> bool:
        """Whether the kernel gives the same wrong elements for these inputs, on every rank."""
        again = self.in_view(self.call_with(inputs, with_offset=with_offset))
        tolerance = 0 if self.checked.is_exact(self.name) else 2 * ELEMENT_UNITS * self.unit
        same = (again == self.actual) | ((again - self.actual).abs() <= tolerance)
        return not self.group.anyone(not bool((same | self.actual.isnan())[self.wrong].all()))

    def is_right_on(self, inputs: HostInputs, guard: int = FINITE_GUARD, with_offset: bool = True) -> bool:
        """Whether the kernel passes on these inputs on every rank, with the tolerance of the failed call."""
        call = self.call_with(inputs, guard, with_offset)
        call.is_probe, call.cascade = (
            self.checked.call.is_probe,
            run_cascade(self.case, self.case.upload(inputs)),
        )
        return not self.group.anyone(
            check_call(self.case, call, self.checked.view, self.checked.exact).failed
        )

    def probe_again(self, recipe: Recipe, exact: bool) -> "Inquiry | None":
        """Calls the kernel on another probe. None if it gets that one right."""
        call = self.call_with(self.case.probe_inputs(_SPARE_CALL, recipe))
        if not exact or self.case.traits.is_lossy:
            call.cascade = run_cascade(self.case, self.case.upload(call.inputs))
        checked = check_call(self.case, call, self.checked.view, exact)
        call.cascade = call.cascade or self.checked.call.cascade  # later calls need only its shapes
        return self.of_first_wrong_output(self.case, checked)
