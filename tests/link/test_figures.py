"""Definitions, files and flags, with no ranks."""

import os

import pytest
import torch

from mc2_harness.cli.main import main
from mc2_harness.devices.cpu import Cpu
from mc2_harness.tools.link.arena import Arena
from mc2_harness.tools.link.bursts import Timed, time_bursts
from mc2_harness.tools.link.collectives import input_and_output
from mc2_harness.tools.link.figures import Direction, Figure, LinkRun, WeakLink, new_folder, write_csv

FROZEN = """\
part,operation,sender,receiver,size_bytes,threads,calls,time_us,p50_us,p90_us,p99_us,gb_per_s,bus_gb_per_s,\
weak,device,chip,transport,world_size,run_failure,format
transfers,batch_write,0,1,32768,2,200,50.0,100.5,180.1,198.01,20.9715,,0,npu,910C,hccl,2,,1
collectives,all_reduce,,,1000,1,1,2.0,2.0,2.0,2.0,0.5,0.75,0,npu,910C,hccl,2,,1
pairs,write,0,1,1000,1,1,4.0,4.0,4.0,4.0,0.25,,1,npu,910C,hccl,2,,1
"""


def test_the_csv_holds_memfabrics_figures_in_a_frozen_form(tmp_path):
    """Two threads of 100 calls in 10 ms: 10 ms / 200, and 200 x 32 x 32 KiB / 10 ms."""
    route, batches = Direction(0, 1), {"threads": 2, "blocks": 32}
    figures = [
        Figure.of(
            "transfers", "batch_write", 32768, wall_us=1e4, calls_us=range(1, 201), route=route, **batches
        ),
        Figure.of("collectives", "all_reduce", 1000, wall_us=2, calls_us=[2.0], bus_bytes=1500),
        Figure.of("pairs", "write", 1000, wall_us=4, calls_us=[4.0], route=route),
    ]
    weak = [WeakLink(route, 1000, 4, Direction(1, 0), 1)]
    write_csv(LinkRun("npu", "hccl", 2, "910C", [0, 0], figures, weak), tmp_path / "link.csv")
    assert (tmp_path / "link.csv").read_text() == FROZEN


def test_each_run_gets_a_new_folder(tmp_path):
    assert new_folder(tmp_path) != new_folder(tmp_path)


@pytest.mark.parametrize(("budget", "counts"), [(3600, [1, 40, 40, 20]), (1e-12, [1, 3])])
def test_the_warm_up_is_not_counted_and_the_budget_cuts_calls(budget, counts):
    made = []

    def burst(count):
        made.append(count)
        return Timed(10 * count, [10] * count)

    timed = time_bursts(burst, lambda own: own, room=40, most=100, budget=budget)
    assert made == counts
    assert timed == (10 * sum(counts[1:]), [10] * sum(counts[1:]))


def test_the_arena_sees_a_wrong_last_byte_and_a_misplaced_block():
    size = 8 << 20
    arena = Arena(Cpu(), size)
    arena.fill(size)
    assert arena.first_difference(size) is None
    arena.memory[-1] ^= 0x80
    assert arena.first_difference(size).offset == size - 1
    arena.memory[4 << 20 : 6 << 20] = arena.memory[: 2 << 20]
    assert arena.first_difference(size).offset == 4 << 20


def test_a_sum_over_the_most_ranks_is_what_each_rank_expects():
    given = [input_and_output("all_reduce", 4096, rank, 1024)[0] for rank in range(1024)]
    assert torch.equal(torch.stack(given).sum(0), input_and_output("all_reduce", 4096, 0, 1024)[1].long())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--world_size 1", "2 ranks or more"),
        ("--pair 1 1", "two different ranks from 0 to 7"),
        ("--pair 0 8", "two different ranks from 0 to 7"),
        ("--sizes 32 1M", "a size from 1K to 256M, not '32'"),
        ("--sizes 1K 257MiB", "a size from 1K to 256M"),
        ("--sizes 1mb 32kb", "the first, 1 MiB, is above the last, 32 KiB"),
        ("--threads 0", "1 to 32 threads"),
        ("--threads 2 --parts pairs", "apply to the transfers"),
        ("--transport memfabric --parts collectives", "MemFabric has no collectives"),
        ("--data_op_type rdma", "needs --transport memfabric"),
        ("--kernels mine.py", "unrecognized arguments"),
        ("--world_size 129", "pairs of up to 128 ranks"),
        ("--time-budget 300", "needs a --timeout above it"),
        ("--device cpu --world_size 128 --threads 32 --sizes 1K 256M", "GiB of host memory"),
    ],
)
def test_bad_flags_are_refused_before_any_rank_starts(flags, message, capsys, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr("mc2_harness.engine.memory.available_bytes", lambda: 16 << 30)
    assert main(["link", *flags.split()]) == 2
    assert message in capsys.readouterr().err
