"""`python -m tests.devices.ranks FOLDER` runs every example on four forked ranks, and notes what failed."""

import json
import multiprocessing
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo
import torch.distributed as dist
from torch.utils._pytree import tree_flatten

from mc2_harness.devices.cpu_kernels import tiling
from mc2_harness.devices.groups import process_group, register_group
from tests.devices import expert_examples, matmul_examples  # noqa: F401 (they fill EXAMPLES)
from tests.devices.examples import EXAMPLES, RANKS, W
from tests.shipped_kernels import kernels

COMPILED = [
    *("all_reduce-fp16", "all_gather-bf16-True", "reduce_scatter-fp16", "int8_communication"),
    *("quant_gather-fp4_e2m1-mx", "quant_scatter-fp8_e4m3fn-block", "weight_quant_all_reduce-int4-32-True"),
    *("gather_quant_bmm-1-bf16", "quant_sum-quant_reduce_scatter-fp8_e5m2-fp8_e8m0"),
    *("matmul_all_to_all", "all_to_all_matmul", "alltoall_allgather_bmm-0-GELU", "grouped_all_reduce-1"),
    *("routed-npu_alltoallv_gmm-False", "routed-npu_gmm_alltoallv-True"),
    *(["engram-True"] if torch.__version__ >= "2.2" else []),  # 2.1 traces no size that depends on data
]
RUNS = [(name, way) for name in EXAMPLES for way in ("eager", "tiled")]
RUNS += [(name, way) for name in COMPILED for way in ("static", "dynamic")]
# As a share of the largest value. Any other dtype must be exact.
TOLERANCES = {torch.float16: 2**-9, torch.bfloat16: 2**-6, torch.float32: 2**-19}


def lookup(storage, with_grad):
    size = kernels()["ElasticBuffer"].get_engram_storage_size_hint(*storage.shape, storage.dtype)
    keywords = {"num_cpu_bytes": size, "num_max_tokens_per_rank": 5, "with_grad": with_grad}
    buffer = kernels()["ElasticBuffer"](process_group("all"), **keywords)
    buffer.engram_write(storage)

    def call(ids, grad, **_):
        if not with_grad:
            return buffer.engram_fetch(ids)()
        fetched, context = buffer.engram_fetch(ids)()
        return fetched, *buffer.engram_fetch_grad(grad, context)

    return call


def run(name, way, rank):
    example = EXAMPLES[name](rank)
    kernel = lookup(**example.keywords) if example.entry == "ElasticBuffer" else kernels()[example.entry]
    inputs = [leaf for leaf in tree_flatten((example.args, example.keywords))[0] if torch.is_tensor(leaf)]
    before = [tensor.double() for tensor in inputs]

    def call():
        return kernel(*example.args, **example.keywords)

    # Compiling is slow, so one rank does it and the others meet it eagerly.
    if way in ("static", "dynamic") and rank == 0:
        torch._dynamo.reset()
        if way == "dynamic" and name in COMPILED[:3]:
            torch._dynamo.mark_dynamic(example.args[0], 0)  # raises if a check fixes the size
        call = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=way == "dynamic")
    with mock.patch.object(tiling, "ELEMENTS_PER_TILE", elements_per_tile(example, way)):
        outputs = call()
    for actual, expected in zip(tree_flatten(outputs)[0], example.expected, strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            values, dtype = expected
            assert actual.dtype == dtype
            tolerance = TOLERANCES.get(dtype, 0) * values.abs().max() if values.numel() else 0
            torch.testing.assert_close(actual.double(), values, rtol=0, atol=float(tolerance))
    assert all(torch.equal(tensor.double(), old) for tensor, old in zip(inputs, before, strict=True))


def elements_per_tile(example, way):
    """Small enough for several tiles and weight panels."""
    if way != "tiled":
        return tiling.ELEMENTS_PER_TILE
    return 600 if tree_flatten(example.args)[0][0].shape[-1] > 100 else 30


def serve(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), W)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=W, timeout=timedelta(seconds=60))
    register_group("all", dist.group.WORLD)
    for name, members in (("ep", [[0, 1], [2, 3]]), ("tp", [[0, 2], [1, 3]])):
        register_group(name, dist.new_subgroups_by_enumeration(members)[0])
    problems = {}
    for name, way in RUNS:
        try:
            run(name, way, rank)
            problems[f"{name} {way}"] = ""
        except AssertionError:
            problems[f"{name} {way}"] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(problems))
    dist.barrier()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=serve, args=(rank, Path(sys.argv[1]))) for rank in RANKS]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))
