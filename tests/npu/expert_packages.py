"""Mocks of MindSpeed's and cann_ops_transformer's entries, with the documented signatures.

They log how they were called, and have the cpu kernels compute over gloo.
"""

import json
import os
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from mc2_harness.devices.groups import process_group, register_group
from tests.shipped_kernels import kernels

MODULES = {
    "npu_alltoall_allgather_bmm": "mindspeed/ops/npu_all_to_all_all_gather_bmm.py",
    "npu_grouped_mat_mul_all_reduce": "mindspeed/ops/npu_grouped_mat_mul_all_reduce.py",
    "ElasticBuffer": "cann_ops_transformer/__init__.py",
}


def install(folder):
    for entry, module in MODULES.items():
        (folder / module).parent.mkdir(parents=True, exist_ok=True)
        (folder / module).write_text(f"from {__name__} import {entry}\n")


def calls(folder, entry):
    """Rank 0's, each without repeats. A tensor reads like "npu float16 [2, 3]"."""
    lines = dict.fromkeys((folder / "mock-0.jsonl").read_text().splitlines())
    return [arguments for name, arguments in map(json.loads, lines) if name == entry]


def _log(entry, **arguments):
    def described(tensor):
        return f"{tensor.device.type} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"

    with (Path(os.environ["STANDIN_FOLDER"]) / f"mock-{dist.get_rank()}.jsonl").open("a") as log:
        print(json.dumps([entry, arguments], default=described), file=log)


def _members(hcom):
    return dist.get_process_group_ranks(process_group(hcom))


@cache
def _over_gloo(hcom):
    register_group(
        f"gloo {hcom}", dist.new_group(_members(hcom), backend="gloo", use_local_synchronization=True)
    )
    return f"gloo {hcom}"


def _on_cpu(function, *args, **kwargs):
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    return tree_map_only(torch.Tensor, lambda tensor: tensor.npu(), function(*args, **kwargs))


def npu_alltoall_allgather_bmm(
    x, weight, group_ep, group_ep_worldsize, group_tp, group_tp_worldsize, **keywords
):
    entry = "npu_alltoall_allgather_bmm"
    _log(entry, x=x, strides=weight.stride(), ep=_members(group_ep), tp=_members(group_tp), **keywords)
    groups = _over_gloo(group_ep), group_ep_worldsize, _over_gloo(group_tp), group_tp_worldsize
    return _on_cpu(kernels()[entry], x, weight, *groups, **keywords)


def npu_grouped_mat_mul_all_reduce(x, weight, hcomm, **keywords):
    entry = "npu_grouped_mat_mul_all_reduce"
    _log(entry, x=x, weight=weight, **keywords)
    return _on_cpu(kernels()[entry], x, weight, _over_gloo(hcomm), **keywords)


class ElasticBuffer(kernels()["ElasticBuffer"]):
    def __init__(self, group, **keywords):
        _log("ElasticBuffer", backend=dist.get_backend(group), **keywords)
        super().__init__(dist.new_group(backend="gloo"), **keywords)

    def engram_write(self, storage):
        _log("engram_write", storage=storage)
        super().engram_write(storage)

    def engram_fetch(self, indices):
        _log("engram_fetch", indices=indices)
        fetch = super().engram_fetch(indices.cpu())
        return lambda: _on_cpu(fetch)

    def engram_fetch_grad(self, grad_fetched, fetch_ctx):
        _log("engram_fetch_grad", grad_fetched=grad_fetched)
        return _on_cpu(super().engram_fetch_grad, grad_fetched, fetch_ctx)
