"""A plug-in whose routing differs between calls, and kernels that keep an old one."""

from dataclasses import replace
from threading import local

import numpy as np
import pytest

import mc2_harness as mc2
from mc2_harness.devices.kernels import KernelSource
from mc2_harness.engine.config import RunConfig
from mc2_harness.op_interface.placement import validate
from mc2_harness.scenes.precision.ranks import check_precision
from mc2_harness.scenes.table import scene_called
from mc2_harness.verdict.earlier_outputs import EarlierOutputs
from tests.operators.thread_ranks import on_ranks


class Pick(mc2.Operator):
    changes_routing = True
    grows: bool = False

    @property
    def ids(self):
        return np.random.default_rng(self.routing_round).integers(
            50, size=20 + self.grows * self.routing_round
        )

    def inputs(self, rank):
        yield mc2.data("table", (50, 32), "fp16")
        yield mc2.given("ids", self.ids)

    def golden(self, x, ops):
        return {"rows": ops.prefix(ops.take(x.table, self.ids), 30)}

    def fused(self, x, kernels, group):
        rows = x.table.new_full((30, 32), float("nan"))
        rows[: len(x.ids)] = x.table[kernels.ids_used(x.ids).long()]
        return {"rows": rows}


def verdict(ids_used, **cells):
    """`ids_used` gets this rank's ids of all calls so far."""
    own = local()

    def kernel(ids):
        vars(own).setdefault("calls", []).append((ids.data_ptr(), ids.clone()))
        return ids_used(own.calls)

    def run(case):
        kernels = KernelSource(case.device, {"ids_used": kernel})
        case.rank = replace(case.rank, kernels=kernels, earlier_outputs=EarlierOutputs())
        return check_precision(case, RunConfig(scene=scene_called("npu")), None)[0], own.calls

    return on_ranks(Pick(case_name="pick", world_size=2, **cells), run)[0]


@pytest.mark.parametrize(("grows", "lengths"), [(False, [20] * 4), (True, [20, 21, 22, 20, 20])])
def test_a_right_kernel_passes_three_routings_and_stress_takes_them_in_turn(grows, lengths):
    result, calls = verdict(lambda calls: calls[-1][1], grows=grows, stress=4)
    assert result.status.value == "PASS"
    seen = [tuple(ids.tolist()) for _, ids in calls]
    assert [len(ids) for ids in seen[:-4]] == lengths
    assert len(set(seen)) == 3 and seen[-4:] == [seen[1], seen[2], seen[0], seen[1]]


@pytest.mark.parametrize(
    "ids_used",
    [
        lambda calls: calls[0][1],
        lambda calls: calls[-2:][0][1],
        lambda calls: calls[-3 if len(calls) > 2 else -1][1],
        lambda calls: next(ids for address, ids in calls if address == calls[-1][0]),
        lambda calls: calls[-2 if len(calls) == 7 else -1][1],
    ],
    ids=["first", "previous", "two calls ago", "by address", "once under stress"],
)
def test_a_kernel_that_keeps_old_ids_fails_as_stale(ids_used):
    result, _ = verdict(ids_used, stress=4)
    assert (result.status.value, result.fault) == ("FAIL", "stale")
    assert "follows the ids or counts of an earlier call" in result.message


def test_every_round_is_checked_before_it_runs():
    class LastIsIllegal(Pick):
        def check(self):
            if self.routing_round == 2:
                raise mc2.ColumnError("grows", "is too large")

    with pytest.raises(mc2.ColumnError, match="too large"):
        validate(LastIsIllegal(case_name="pick", world_size=2))
