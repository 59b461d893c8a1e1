"""Puts each wrapped kernel before the default verdict and the named standards, and counts what they say."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mc2_harness.cases.case import Case
from mc2_harness.devices.device import MissingEntry
from mc2_harness.engine.outcomes import result_of
from mc2_harness.engine.workers import Worker, task_of
from mc2_harness.golden.views import EVERYTHING
from mc2_harness.launch.channel import Json
from mc2_harness.launch.cluster import Cluster
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.loading import is_shipped
from mc2_harness.op_interface.objections import skip_reasons
from mc2_harness.op_interface.operator import Operator
from mc2_harness.op_interface.placement import layout_of
from mc2_harness.op_interface.tracing import traits_of
from mc2_harness.results.record import Result, Status
from mc2_harness.tools.selftest.faults import FAULTS
from mc2_harness.tools.selftest.injector import FaultInjector, Wrapper
from mc2_harness.tools.selftest.old_routing import OLD_ROUTING
from mc2_harness.tools.selftest.variants import VARIANTS
from mc2_harness.verdict.call_checks import check_call
from mc2_harness.verdict.calls import Method, call_for_verdict
from mc2_harness.verdict.judge import judge, objection_of
from mc2_harness.verdict.thresholds import STANDARDS

WRAPPERS = [*VARIANTS, *FAULTS, OLD_ROUTING]
DEFAULT = "default"


@dataclass(frozen=True)
class Trial:
    op: str
    case_name: str
    wrapper: Wrapper
    result: Result
    objecting: set[str]
    """The default verdict and the standards that fail it."""

    @property
    def mistake(self) -> str | None:
        """What the default verdict got wrong."""
        status, seeded, named = self.result.status, self.wrapper.fault, self.result.fault
        if status not in (Status.PASS, Status.FAIL):
            return None if status is Status.SKIP else status.value
        if seeded is None:
            return "false alarm" if status is Status.FAIL else None
        if status is Status.PASS:
            return "missed"
        return None if named in (seeded, "unknown") else "misnamed"


@dataclass
class Tally:
    faults: int = 0
    correct: int = 0
    named: int = 0
    caught: Counter[str] = field(default_factory=Counter)
    false_alarms: Counter[str] = field(default_factory=Counter)
    mistakes: Counter[str] = field(default_factory=Counter)

    def add(self, trial: Trial) -> None:
        self.mistakes.update(filter(None, [trial.mistake]))
        if trial.wrapper.fault:
            self.faults += 1
            self.named += trial.result.fault == trial.wrapper.fault
            self.caught.update(trial.objecting)
        else:
            self.correct += 1
            self.false_alarms.update(trial.objecting)


def run_trial(worker: Worker, task: Json) -> Json:
    """None if the case cannot have this fault."""
    operator, wrapper = worker.operator_of(task), WRAPPERS[task["wrapper"]]
    injector = FaultInjector(operator, worker.rank, wrapper)
    try:
        injector.load_entry()
    except MissingEntry as missing:
        return Result(status=Status.SKIP, message=str(missing)).model_dump()
    if not wrapper.applies(injector) or (wrapper.fault and not injector.rows):
        return None
    method = Method.SAMPLED if task["sampled"] and traits_of(operator).linear_in_columns else Method.FULL
    calls = call_for_verdict(injector, method)
    result = judge(injector, calls, method)
    # Only for plug-ins: in a shipped operator, every fault that applies must have an effect.
    if (
        wrapper.fault
        and result.status is Status.PASS
        and not is_shipped(type(operator))
        and injector.changes_nothing(calls)
    ):
        return None
    whole = check_call(injector, calls[0], EVERYTHING, exact=True, with_noise=injector.traits.is_lossy)
    objecting = [standard for standard in STANDARDS if objection_of(injector, whole, standard)]
    return result.model_dump() | {"objecting": objecting}


def trials(
    cluster: Cluster,
    operator: Operator,
    row: Case,
    sampled: bool,
    timeout: float,
    wrappers: Sequence[Wrapper] = WRAPPERS,
) -> Iterator[Trial]:
    """Ends early if the device's own kernel does not pass, since no fault can be seeded in it then."""
    layout, task = layout_of(operator), task_of(operator, row) | {"sampled": sampled}
    tasks = [task | {"wrapper": WRAPPERS.index(wrapper)} for wrapper in wrappers]
    for wrapper, outcome in zip(wrappers, cluster.run(layout.size, layout, tasks, timeout), strict=True):
        if outcome.kind == "done" and outcome.results[0] is None:
            continue
        result = result_of(outcome, skip_reasons(operator, Target.of(cluster.worker_infos[0])))
        objecting = {name for each in outcome.results if each for name in each.get("objecting", ())}
        objecting |= {DEFAULT} if result.status is Status.FAIL else set()
        yield Trial(operator.name, row.name, wrapper, result, objecting)
        if wrapper is WRAPPERS[0] and result.status is not Status.PASS:
            return
