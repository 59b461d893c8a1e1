"""Writes a run's plan into its record, before any rank starts."""

import os
from functools import partial

from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.planned import Planned
from mc2_harness.engine.planning import Plan
from mc2_harness.engine.recording import all_shards_digest
from mc2_harness.op_interface.extras import class_extras_of
from mc2_harness.results.record import PlannedCase, row_key
from mc2_harness.results.run_writer import RunWriter


def write_plan(run: RunWriter, plan: Plan, config: RunConfig) -> None:
    stored = partial(stored_form, plan=plan, config=config)
    if run.resumed:
        run.follow_rows({row_key(case): (case.case_name, case.repro) for case in map(stored, plan.cases)})
    run.write_plan(map(stored, plan.cases))
    run.update(
        world_size=plan.world_size,
        all_shards=all_shards_digest(plan.all_shards, plan.world_size),
        environment={name: value for name, value in os.environ.items() if name.startswith("HCCL_")},
    )
    stems = {name: class_extras_of(op).result_stem for name, op in config.operators.by_any_name.items()}
    run.csv_files.legacy_stems = {name: stem for name, stem in stems.items() if stem}


def stored_form(case: Planned, plan: Plan, config: RunConfig) -> PlannedCase:
    given = case.given
    return PlannedCase(
        op=given.op,
        workbook=given.origin.workbook,
        sheet=given.origin.sheet,
        case_name=given.name,
        case_number=given.origin.number,
        fingerprint=given.fingerprint,
        scene=config.scene.name,
        purpose=config.scene.purpose,
        device=config.device,
        world_size=case.world_size,
        repro=config.rerun_line(given, case.world_size, plan.world_size),
        form=case.form,
    )
