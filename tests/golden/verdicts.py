"""The real verdict on a plug-in's operator, on ranks that are threads."""

from dataclasses import replace

from mc2_harness.devices.kernels import KernelSource
from mc2_harness.op_interface.points import cells_of, legal
from mc2_harness.verdict.calls import call_for_verdict, method_for
from mc2_harness.verdict.earlier_outputs import EarlierOutputs
from mc2_harness.verdict.judge import judge
from tests.golden import plugin_ops
from tests.operators.thread_ranks import on_ranks

SIZES = {"m": 34, "k": 257, "n": 72, "hidden": 40}


def case_of(op, ranks=2, seed=0, **point):
    sizes = {name: SIZES[name] for name in op.sizes}
    return legal(op, cells_of(op, {"ranks": ranks, **sizes, **point}) | {"seed": seed}, ranks)


def verdict(operator, standard=None, **kernels):
    """`kernels` replace the right ones."""

    def run(case):
        source = KernelSource(case.device, vars(plugin_ops) | kernels)
        case.rank = replace(case.rank, kernels=source, earlier_outputs=EarlierOutputs())
        method = method_for(case)
        return judge(case, call_for_verdict(case, method), method, standard)

    return on_ranks(operator, run)[0]
