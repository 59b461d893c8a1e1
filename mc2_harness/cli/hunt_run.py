"""`hunt` from its flags to its exit status. Imported once torch is."""

from dataclasses import replace
from functools import partial
from itertools import islice

from mc2_harness.cli.declarations import warn_of_problems
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.planned import DEFAULT_WORLD_SIZE
from mc2_harness.engine.recording import agreement
from mc2_harness.engine.unused_kernels import refuse_unused_kernels
from mc2_harness.engine.workers import open_ranks
from mc2_harness.op_interface.layout import Layout
from mc2_harness.op_interface.limits import Target
from mc2_harness.op_interface.loading import operator_called
from mc2_harness.results.exit_status import FAILED, PASSED
from mc2_harness.tools.hunt.batches import drawn_cases
from mc2_harness.tools.hunt.hunt import Hunt
from mc2_harness.tools.shrink.candidates import ShrinkRunner

_say = partial(print, flush=True)


def hunt(config: RunConfig, name: str, seed: int, seconds: float, most_cases: int | None) -> int:
    op, ranks = operator_called(name, config.operators), config.ranks_asked_for or DEFAULT_WORLD_SIZE
    with open_ranks(config, ShrinkRunner(config), agreement(config, ()) | {"OP": op.name}) as cluster:
        if not config.topology.is_leader:
            return cluster.follow()
        warn_of_problems(config.operators, [name])
        job = Hunt(op, cluster, config, seconds, _say)
        cluster.start_workers(ranks, Layout(ranks))
        refuse_unused_kernels(config, [op.name], cluster.worker_infos[0]["replaced"])
        found = Target.of(cluster.worker_infos[0])
        target = replace(found, chip=found.chip or config.soc)
        _say(f"hunting in {op.name} on {ranks} {config.device} rank(s), seed {seed}, for up to {seconds:g} s")
        try:
            job.run(islice(drawn_cases(op, config, ranks, target, seed), most_cases))
        except KeyboardInterrupt:
            _summarise(job)
            raise
        _summarise(job)
        status = FAILED if job.workbooks else PASSED
        cluster.finish(status)
        return status


def _summarise(job: Hunt) -> None:
    coverage = job.coverage
    _say(f"{coverage.cases} cases in {job.elapsed:.0f} s: {coverage.passed} passed, {coverage.failed} failed")
    for line in coverage.lines():
        _say(line)
    for path in job.workbooks:
        _say(f"wrote {path}")
