"""A run from its RunConfig to its exit status. It imports torch only once its record is open."""

from contextlib import ExitStack

from mc2_harness.engine.collector import without_collector
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.listener import Listener
from mc2_harness.engine.recording import agreement, recording


def run_sweep(config: RunConfig, listener: Listener) -> int:
    """Every process of a launch calls this. Only the leader writes the record."""
    topology = config.topology
    with ExitStack() as record:
        opened = record.enter_context(recording(config, listener)) if topology.is_leader else None
        with without_collector():
            # One process of each server reads the cases, so that the servers can compare them.
            given = config.chosen_cases(listener.warn) if topology.is_server_head else []
            config.import_torch()
            from mc2_harness.engine.hccl_buffer import size_buffers
            from mc2_harness.engine.plan_record import write_plan
            from mc2_harness.engine.planning import Plan, plan_cases
            from mc2_harness.engine.run_case import runner_for
            from mc2_harness.engine.sweep import sweep_for
            from mc2_harness.engine.workers import open_ranks

            plan = plan_cases(given, config, listener.warn) if given else Plan([], [], 0)
            runner, sweep_class = runner_for(config), sweep_for(config)
        if opened:
            size_buffers(plan.cases, config.soc, listener)
            write_plan(opened[0], plan, config)
        identity = agreement(config, [case.given for case in plan.cases])
        with open_ranks(config, runner, identity, listener.say if config.show_output else None) as cluster:
            if opened is None:
                return cluster.follow()
            run, watcher = opened
            # Under torchrun the first process that exits ends the others, so the record is closed first.
            with record.pop_all():
                status = sweep_class(cluster, run, config, plan, listener, watcher).run_all()
                run.finish(status)
            cluster.finish(status)
            return status
