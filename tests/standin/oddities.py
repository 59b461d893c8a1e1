"""Calls that CANN refuses or gets wrong. Each runs on two forked ranks, and notes what it met."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch_npu

from tests.standin.machine import DEVICE_NAMES

RANKS = 2


def ones(*shape, dtype=torch.half):
    return torch.ones(shape).to(dtype).npu()


def all_reduce(hcom):
    return torch_npu.npu_mm_all_reduce_base(ones(2, 4), ones(4, 2), hcom)


def gather_short_k(hcom):
    mode = "ai_cpu" if "950" in os.environ["STANDIN_SOC"] else "aiv"
    return torch_npu.npu_all_gather_quant_mm(ones(2, 128), ones(128, 2), hcom, RANKS, comm_mode=mode)[0]


def _scatter_int8(hcom, **keywords):
    x1, x2 = ones(2, 256, dtype=torch.int8), ones(256, 4, dtype=torch.int8)
    return torch_npu.npu_quant_mm_reduce_scatter(x1, x2, hcom, RANKS, y_dtype=torch.half, **keywords)[0]


def scatter_short_scale(hcom):
    return _scatter_int8(hcom, x2_scale=torch.tensor([[1.0, 1, 1, 3]]).npu()[:, :3])


def scatter_with_bias(hcom):
    scale = ones(1, 4, dtype=torch.float32).cpu().view(torch.int32).long().npu()
    return _scatter_int8(hcom, x2_scale=scale, bias=ones(4, dtype=torch.float32))


def scatter_in_blocks(hcom):
    return torch_npu.npu_quant_mm_reduce_scatter(ones(2, 256), ones(256, 2), hcom, RANKS, block_size=128)[0]


def exchange_transposed(hcom):
    return torch_npu.npu_matmul_all_to_all(ones(2, 4), ones(2, 4).t(), hcom, RANKS)


def dispatch(hcom):
    return torch_npu.npu_alltoallv_gmm(ones(2, 4), ones(1, 4, 2), hcom, RANKS, [1, 1], [1, 1])[0]


def grouped_view(hcom):
    from mindspeed.ops.npu_grouped_mat_mul_all_reduce import npu_grouped_mat_mul_all_reduce

    x = torch.tensor([[1.0], [5.0]]).half().npu()[1:]
    return npu_grouped_mat_mul_all_reduce([x], [ones(1, 1)], hcom, group_list=[1], split_item=3)[0]


def quant_sum(hcom, rows=2):
    from cann_ops_transformer.ops import quant_all_reduce

    return quant_all_reduce(
        ones(rows, 1024, dtype=torch.int8), ones(rows, 8, dtype=torch.float32), hcom, RANKS
    )


def quant_sum_of_one_row(hcom):
    return quant_sum(hcom, rows=1)


def quant_sum_after_a_collective(_):
    dist.all_reduce(ones(1))
    return quant_sum(_name_of(dist.new_group()))


def _buffer():
    from cann_ops_transformer import ElasticBuffer

    return ElasticBuffer(dist.group.WORLD, num_cpu_bytes=2 << 20)


def second_buffer(_):
    _buffer().destroy()
    _buffer()


def fetch_beyond(_):
    buffer, ids = _buffer(), torch.tensor([9], dtype=torch.int32).npu()
    buffer.engram_write(torch.ones(1, 128))
    torch.full((128,), 7.0).npu()  # the output gets this memory
    return buffer.engram_fetch(ids)()


def _name_of(group):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def rank_main(rank, store, function, chip, variables):
    os.environ.update(variables, STANDIN_SOC=DEVICE_NAMES[chip])
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    try:
        met = globals()[function](_name_of(dist.group.WORLD)).cpu().max().item()
    except RuntimeError as error:
        met = str(error)
    if rank == 0:
        Path(f"{store}.json").write_text(json.dumps(met))


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    for index, call in enumerate(json.loads(sys.argv[2])):
        store = f"{sys.argv[1]}/{index}"
        ranks = [fork.Process(target=rank_main, args=(rank, store, *call)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
