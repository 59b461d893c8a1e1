"""Two forked ranks compare the stand-in's operators and collectives with torch's own."""

import multiprocessing
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as functional
import torch_npu

from mc2_harness.devices.npu import Npu

RANKS = 2
INDEX = torch.tensor([3, 0, 3, 1])
SMALL_OPERATORS = {
    "matmul": lambda x: x @ x.t(),
    "addmm": lambda x: torch.addmm(x[0, :4], x, x.t()),
    "bmm": lambda x: torch.bmm(x.view(2, 2, 8), x.view(2, 8, 2)),
    "arithmetic": lambda x: (x + x[0] - 1) * x / (x.abs() + 2) * 3,
    "in place": lambda x: x.clone().add_(x).mul_(2).div_(4),
    "quantise": lambda x: (x.float() / 0.3).round().clamp(-5, 5).to(torch.int8),
    "reduce": lambda x: x.amax(1) + x.sum(1) + x.float().sum(),
    "views": lambda x: torch.cat([x.t()[1::2, 1:].contiguous(), x[:, 2:5]]),
    "fill": lambda x: torch.stack([torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, torch.nan)]),
    "select": lambda x: x.index_select(0, INDEX.to(x.device)),
    "index_add": lambda x: x.index_add(0, INDEX.to(x.device), x),
    "repeat": lambda x: x.repeat_interleave(2, 1).repeat_interleave(INDEX.to(x.device), 0),
    "activations": lambda x: (
        functional.gelu(x, approximate="tanh") + functional.silu(x) + x.relu() + x.sigmoid()
    ),
}


def same(actual, expected, name=""):
    torch.testing.assert_close(actual.cpu(), expected, equal_nan=True, msg=lambda text: f"{name}: {text}")


def small_operators():
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.randint(-4, 5, (4, 8)).to(dtype)
        for name, operator in SMALL_OPERATORS.items():
            same(operator(x.npu()), operator(x), name)


def quantised_matmuls(device):
    x, w = torch.randint(-3, 4, (6, 64), dtype=torch.int8), torch.randint(-3, 4, (64, 40), dtype=torch.int8)
    scale, exact = torch.full((40,), 0.5), x.float() @ w.float()
    packed = torch_npu.npu_trans_quant_param(scale.npu())
    for weight in (w.npu(), device.find_kernel("npu_format_cast")(w.npu(), 29)):
        same(torch_npu.npu_quant_matmul(x.npu(), weight, packed, output_dtype=torch.half), exact.half() / 2)
    assert torch_npu.get_npu_format(weight) == 29
    same(
        torch_npu.npu_weight_quant_batchmatmul(x.half().npu(), w.npu(), scale.half().npu()), exact.half() / 2
    )
    experts, ends = torch.stack([w, -w]).half().npu(), torch.tensor([2, 6]).npu()
    [y] = torch_npu.npu_grouped_matmul(
        [x.half().npu()], [experts], group_list=ends, split_item=3, group_type=0
    )
    same(y, torch.cat([exact[:2], -exact[2:]]).half())


def collectives(rank):
    def results(device, group):
        x = (torch.arange(12.0).view(4, 3) + 100 * rank).to(device)
        total, copy, sent = x.clone(), x.clone(), x.clone()
        gathered, scattered, even, uneven = (x.new_empty(rows, 3) for rows in (8, 2, 4, (2, 6)[rank]))
        dist.all_reduce(total, group=group)
        dist.broadcast(copy, 1, group=group)
        dist.all_gather_into_tensor(gathered, x, group=group)
        dist.reduce_scatter_tensor(scattered, x, group=group)
        dist.all_to_all_single(even, x, group=group)
        dist.all_to_all_single(uneven, x, [(1, 3)[rank]] * RANKS, [1, 3], group=group)
        (dist.recv if rank else dist.send)(sent, 1 - rank, group=group)
        dist.barrier(group)
        return torch.cat([total, copy, gathered, scattered, even, uneven, sent])

    same(results("npu", dist.new_group([0, 1])), results("cpu", dist.new_group(backend="gloo")))


def fp32_matmul_keeps_its_precision(device):
    torch.npu.matmul.allow_hf32 = True
    x = torch.ones(3, 5).npu()
    same(device.matmul(x, x.t()), torch.full((3, 3), 5.0))
    assert torch.npu.matmul.allow_hf32


def events_and_memory():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    torch.zeros(1 << 20, device="npu")
    end.record()
    torch.npu.synchronize()
    assert start.elapsed_time(end) > 0
    assert torch.npu.max_memory_allocated() >= 4 << 20


def graphs(rank):
    import torchair

    def run(**keywords):
        backend = torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())
        fused = torch.compile(
            lambda x: torch_npu.npu_mm_reduce_scatter_base(x, x.t(), hcom, RANKS, **keywords),
            backend=backend,
            fullgraph=True,
        )
        return fused(torch.ones(4, 256, dtype=torch.half).npu())

    hcom = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    same(run(), torch.full((2, 4), 512, dtype=torch.half))
    with pytest.raises(RuntimeError, match="comm_mode"):
        run(comm_mode="aiv")


def rank_main(rank, store):
    device = Npu(rank)
    dist.init_process_group("hccl", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    small_operators()
    quantised_matmuls(device)
    fp32_matmul_keeps_its_precision(device)
    collectives(rank)
    events_and_memory()
    graphs(rank)
    with pytest.raises(RuntimeError, match="the stand-in does not implement aclnnSin"):
        torch.ones(1).npu().sin()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank_main, args=(rank, sys.argv[1])) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
