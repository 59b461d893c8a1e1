"""The steps that run cases: every operator, each scene, and a short selftest."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from mc2_harness.cases.case import Case
from mc2_harness.cases.workbook import ILLEGAL_SHEET
from mc2_harness.engine.config import DEFAULT_SCENE, RunConfig, Warn
from mc2_harness.engine.run import run_sweep
from mc2_harness.engine.scene import Scene
from mc2_harness.engine.workers import open_ranks
from mc2_harness.op_interface.loading import CANN_DEFECTS
from mc2_harness.op_interface.objections import objections, why_absent
from mc2_harness.results.record import CaseRecord, Status
from mc2_harness.results.store import load_run
from mc2_harness.scenes.saved.aclnn import lack_of_program
from mc2_harness.scenes.saved.folder import BIN_PATH
from mc2_harness.scenes.table import SCENES
from mc2_harness.tools.doctor.causes import SEND_ARCHIVE, problems_of
from mc2_harness.tools.doctor.checkup import Checkup, Suspect
from mc2_harness.tools.doctor.picking import LEGAL_SHEET, cases_of, chosen_operators, sound_operators
from mc2_harness.tools.doctor.steps import OPERATORS, SAVED_BY
from mc2_harness.tools.selftest.subjects import subjects
from mc2_harness.tools.selftest.trials import DEFAULT, WRAPPERS, Tally, run_trial, trials

_OPERATORS_IN_A_SCENE = 2
_SAMPLING_SECONDS = 1.0
_NO_OPERATOR = "Fix the operators' problems, or name other operators or another --world_size."


@dataclass(frozen=True)
class _Picked:
    picked: Sequence[Case]
    words = ("doctor",)
    is_mixed = False

    def cases(self, config: RunConfig, warn: Warn) -> list[Case]:
        return list(self.picked)


def check_operators(checkup: Checkup) -> None:
    known, chosen = checkup.known, chosen_operators(checkup)
    # An operator that the user named is never left out in silence.
    expected = [op for op in chosen if checkup.names or not why_absent(op, known.target)]
    if untried := [op.name for op in expected if not cases_of(checkup, op)]:
        where = f"{known.ranks} ranks{f' of a {known.target.chip}' if known.target.chip else ''}"
        what = f"not tested, since no small shipped case is for {where}: {', '.join(untried)}"
        checkup.add("WARN", what, Suspect.NONE, "Try another --world_size. `mc2-test ops` lists the sizes.")
    cases = [case for op in expected for case in cases_of(checkup, op)]
    _sweep(checkup, SCENES[DEFAULT_SCENE], cases)
    if elsewhere := len(chosen) - len(expected):
        checkup.step.summary += f"; {elsewhere} more are not for this chip"


def check_scene(checkup: Checkup, scene: Scene) -> None:
    if scene.name == "aclnn" and (lack := lack_of_program(checkup.config.device)):
        checkup.step.is_optional = True
        checkup.add(
            "NOT RUN", lack, Suspect.INSTALL, "Only this scene needs it. A wheel has no C++ programs."
        )
        return
    sheet = LEGAL_SHEET if scene.checks_cells else ILLEGAL_SHEET
    firsts = (case for op in sound_operators(checkup) for case in cases_of(checkup, op, sheet)[:1])
    # Compiling one case may take half a minute on an NPU.
    _sweep(checkup, scene, list(islice(firsts, 1 if scene.graph else _OPERATORS_IN_A_SCENE)))


def _sweep(checkup: Checkup, scene: Scene, cases: Sequence[Case]) -> None:
    if not cases:
        checkup.add("NOT RUN", "no operator has a case that it can run", Suspect.NONE, _NO_OPERATOR)
        return
    config = replace(
        checkup.config,
        scene=scene,
        source=_Picked(cases),
        kernels=checkup.config.kernels if scene.calls_kernel else None,
        world_size=checkup.known.ranks,
        soc=None if scene.on_cpu else checkup.known.target.family,
        out=checkup.folder / checkup.step.name,
        arithmetic=",".join(checkup.known.arithmetic) or None,
        time_budget=_SAMPLING_SECONDS if "time_budget" in scene.settings else None,
        waivers=CANN_DEFECTS,
        command=("doctor", "--steps", checkup.step.name),
    )
    if scene.reads_files:
        shutil.copytree(checkup.folder / SAVED_BY[scene.name] / BIN_PATH, config.out / BIN_PATH)
    try:
        run_sweep(config, checkup.listener_for(config))
    finally:
        # Also when the step is ended early, the cases that have run count.
        _note(checkup, load_run(config.out).records, len(cases))


def _note(checkup: Checkup, records: Sequence[CaseRecord], planned: int) -> None:
    checkup.step.problems += problems_of(records)
    if missing := planned - len(records):
        checkup.add("NOT RUN", f"{missing} of {planned} cases have no result", Suspect.NONE, "Run it again.")
    elif all(record.status is Status.SKIP for record in records):
        checkup.add("NOT RUN", "every case was skipped", Suspect.NONE, _NO_OPERATOR)
    unsound = {record.op for record in records if record.status is not Status.PASS}
    if checkup.step.name == OPERATORS:
        checkup.known.unsound_operators = unsound
    counts = Counter("KNOWN" if record.waiver else record.status.value for record in records)
    ops = sorted({record.op for record in records})
    which = ", ".join(ops) if len(ops) <= _OPERATORS_IN_A_SCENE else f"{len(ops)} operators"
    statuses = ", ".join(f"{count} {status}" for status, count in counts.items())
    checkup.conclude(f"{statuses} of {which}" if ops else "", is_usable=not (unsound or missing))
    checkup.save()


def check_verdict(checkup: Checkup) -> None:
    """The selftest, on one case."""
    known, config, tally = checkup.known, checkup.config, Tally()
    # An operator's last subject has the most inputs, so the most faults apply to it.
    candidates = (
        (operator, row)
        for op in sound_operators(checkup)
        for operator, row in reversed(list(subjects(op, known.ranks, thorough=False)))
        if not objections(operator, known.target)
    )
    if not (subject := next(candidates, None)):
        checkup.add("NOT RUN", "no operator has a case that it can run", Suspect.NONE, _NO_OPERATOR)
        return
    with open_ranks(config, run_trial) as cluster:
        for trial in trials(cluster, *subject, sampled=False, timeout=config.timeout):
            verdict = ": ".join(filter(None, (trial.result.status.value, trial.result.message)))
            line = f"{trial.op}, a kernel that {trial.wrapper.description}: {verdict}"
            print(line)
            if trial.wrapper is WRAPPERS[0] and trial.result.status is not Status.PASS:
                checkup.add("NOT RUN", f"no fault can be seeded in {line}", Suspect.KERNEL, _NO_OPERATOR)
                return
            tally.add(trial)
            if trial.mistake:
                checkup.add("FAIL", f"{trial.mistake}: {line}", Suspect.TOOL, SEND_ARCHIVE)
    checkup.conclude(
        f"{tally.caught[DEFAULT]} of {tally.faults} seeded faults caught, and {tally.false_alarms[DEFAULT]} "
        f"false alarms in {tally.correct} correct kernels, on {subject[0].name}"
    )
