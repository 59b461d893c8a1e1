import pytest

from mc2_harness.errors import InputError
from mc2_harness.launch.bounds import Bounds
from mc2_harness.launch.topology import Topology

SECOND_OF_TWO = {"server_num": 2, "server_index": 1, "master_ip": "head"}


def torchrun(local_rank, node=0, nodes=1):
    variables = {
        "TORCHELASTIC_RUN_ID": "none",
        "RANK": node * 4 + local_rank,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": 4,
        "WORLD_SIZE": nodes * 4,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": nodes,
        "MASTER_ADDR": "node0",
        "MASTER_PORT": 29500,
    }
    return {name: str(value) for name, value in variables.items()}


@pytest.mark.parametrize(
    ("flags", "environ", "size", "ranks", "leader", "head", "master"),
    [
        ({}, {}, None, range(6), True, True, "127.0.0.1"),
        ({"dev_num": 2, "master_ip": "head"}, {"RANK": "3"}, None, range(6), True, True, "127.0.0.1"),
        ({}, torchrun(0), 4, [0], True, True, "127.0.0.1"),
        ({}, torchrun(3), 4, [3], False, False, "127.0.0.1"),
        ({}, torchrun(0, node=1, nodes=2), 8, [4], False, True, "node0"),
        (SECOND_OF_TWO, torchrun(0, node=1, nodes=2), 8, [4], False, True, "node0"),
        ({**SECOND_OF_TWO, "dev_num": 4}, {}, 8, [4, 5], False, True, "head"),
        (SECOND_OF_TWO, torchrun(1), 8, [5], False, False, "head"),
        (SECOND_OF_TWO, torchrun(2), 8, [], False, False, "head"),
    ],
)
def test_each_launch_gives_a_process_its_share_of_six_ranks(
    flags, environ, size, ranks, leader, head, master
):
    topology = Topology.detect(**flags, environ=environ)
    assert (topology.fixed_world_size, list(topology.owned_ranks(6))) == (size, list(ranks))
    assert (topology.is_leader, topology.is_server_head, topology.master_ip) == (leader, head, master)


def test_only_the_ranks_that_run_share_a_server():
    topology = Topology.detect(**SECOND_OF_TWO, environ=torchrun(1))
    assert (topology.local_rank(5), topology.local_size(6), topology.local_size(8)) == (1, 2, 4)


@pytest.mark.parametrize(
    ("flags", "environ", "message"),
    [
        ({"server_num": 0}, {}, "at least 1"),
        ({"server_index": 1}, {}, "does not fit --server_num 1"),
        ({"dev_num": -1}, {}, "negative"),
        ({"master_port": 70000}, {}, "65535"),
        (SECOND_OF_TWO, {}, "needs --dev_num"),
        ({"server_num": 2, "dev_num": 8}, {}, "needs --master_ip"),
        ({**SECOND_OF_TWO, "dev_num": 8}, torchrun(0), "--nproc_per_node=4"),
        (SECOND_OF_TWO, torchrun(0, node=0, nodes=2), "node 0 of 2"),
    ],
)
def test_contradictory_flags_are_refused(flags, environ, message):
    with pytest.raises(InputError, match=message):
        Topology.detect(**flags, environ=environ)


@pytest.mark.parametrize("text", ["soon", "0", "nan", "inf"])
def test_a_bound_must_be_a_number_of_seconds(text):
    with pytest.raises(InputError, match="MC2_JOIN_TIMEOUT"):
        Bounds.from_environment({"MC2_JOIN_TIMEOUT": text})
