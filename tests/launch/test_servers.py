"""Several servers, each in a network namespace and a folder of its own."""

import contextlib
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mc2_harness.launch.bounds import Bounds, LaunchError
from mc2_harness.launch.rendezvous import Rendezvous
from mc2_harness.launch.topology import Topology
from tests.launch.launches import Launch, step, torchrun, totals, wait_for
from tests.namespaces import network_hosts

pytestmark = pytest.mark.slow

HANG = {"steps": [step("hang", 4, timeout=600, before="hang with a child", ranks=[3])]}
STRAY_VISITS = """
import socket, sys, time
def connect():
    for _ in range(1200):
        try:
            return socket.create_connection((sys.argv[1], 50001))
        except ConnectionRefusedError:
            time.sleep(0.05)
for words in (b"GET / HTTP/1.0\\r\\n\\r\\n", b'{"kind": "hello", "ranks": 1}\\n', b"[1]\\n", b""):
    connect().sendall(words)
"""


@pytest.fixture
def hosts():
    with network_hosts(2) as hosts:
        yield hosts


@pytest.fixture
def serve(tmp_path, hosts):
    """Starts the driver on one of the hosts, by default with the flags of two servers of two ranks."""
    with contextlib.ExitStack() as stack:

        def serve(index, plan, launcher=(), **variables):
            flags = {"server_num": 2, "server_index": index, "dev_num": 2, "master_ip": hosts[0].address}
            plan = {"flags": flags, "steps": [], **plan}
            return stack.enter_context(
                Launch(tmp_path / str(index), plan, launcher, hosts[index], **variables)
            )

        yield serve


def errors(launch):
    return [line["message"] for line in launch.wait()["error"]]


def test_python_and_torchrun_servers_restart_together_and_share_the_exit_status(serve, hosts):
    steps = [
        step("hang", 4, timeout=1, before="hang", ranks=[3]),
        step("segfault", 4, before="segfault", ranks=[2]),
        step("fewer", 3),
        step("all", 4, before="print", ranks=[3]),
    ]
    leader = serve(0, {"steps": steps, "status": 1}, torchrun(2, "--master_addr=127.0.0.1"))
    subprocess.run(hosts[1].command(sys.executable, "-c", STRAY_VISITS, hosts[0].address), check=True)
    follower = serve(1, {})
    lines = leader.wait()
    assert lines["hang"][0]["message"] == "rank 3 did not finish within 1 s in phase 'before'"
    assert "in misbehave" in lines["hang"][0]["reports"][3]["stack"]
    assert (lines["segfault"][0]["kind"], lines["segfault"][0]["culprits"]) == ("crash", [2])
    assert totals(lines["fewer"][0]) == [6] * 3
    [last] = lines["all"]
    assert totals(last) == [10] * 4
    assert [worker_info[:3] for worker_info in last["worker_infos"]] == [
        [rank, rank % 2, "eth0"] for rank in range(4)
    ]
    assert [report["output"] for report in last["reports"]] == ["", "", "", "from python 你好\nfrom C\n"]
    assert not follower.wait()
    assert (leader.status, follower.status) == (1, 1)


def test_torchrun_joins_servers_by_itself(serve, hosts):
    plan = {"flags": {}, "steps": [step("hang", 2, timeout=1, before="hang", ranks=[1]), step("all", 2)]}
    nodes = ["--nnodes=2", f"--master_addr={hosts[0].address}", "--master_port=29500"]
    leader, follower = (serve(index, plan, torchrun(1, *nodes, f"--node_rank={index}")) for index in (0, 1))
    lines = leader.wait()
    assert lines["hang"][0]["culprits"] == [1]
    assert totals(lines["all"][0]) == [3, 3]
    assert not follower.wait()
    assert (leader.status, follower.status) == (0, 0)


def test_servers_that_disagree_are_refused_by_name(serve):
    launches = [serve(index, {"identity": {"version": "1", "flags": {"seed": index}}}) for index in (0, 1)]
    for launch in launches:
        assert errors(launch) == ["server 1 and server 0 disagree on flags, seed: 1 against 0"]
        assert launch.status == 2


def test_a_server_that_never_arrives_ends_the_run(serve, hosts):
    flags = {"server_num": 2, "server_index": 1, "dev_num": 2, "master_ip": hosts[0].address}
    leader = serve(0, {}, MC2_JOIN_TIMEOUT="0.5")
    follower = serve(1, {"flags": {**flags, "master_port": 50003}}, MC2_JOIN_TIMEOUT="0.5")
    assert errors(leader) == ["server 1 (ranks 2-3) did not arrive at 10.77.0.1:50001 within 0.5 s"]
    assert errors(follower) == ["server 0 did not answer at 10.77.0.1:50003 within 0.5 s: Connection refused"]
    assert (leader.status, follower.status) == (2, 2)


def test_a_server_that_vanishes_ends_the_run_on_both_sides(serve, hosts):
    leader, follower = (serve(index, HANG, MC2_SILENCE_TIMEOUT="2") for index in (0, 1))
    follower.wait_for_hang(3)
    hosts[1].unplug()
    assert errors(leader) == ["lost the connection to server 1"]
    assert errors(follower) == ["lost the connection to server 0"]
    assert (leader.status, follower.status) == (2, 2)
    wait_for(lambda: not leader.survivors() + follower.survivors())


def test_ctrl_c_on_any_server_interrupts_all(serve):
    leader, follower = (serve(index, HANG) for index in (0, 1))
    follower.wait_for_hang(3)
    follower.process.send_signal(signal.SIGINT)
    for launch in (leader, follower):
        assert not launch.wait()
        assert (launch.status, launch.stderr) == (130, "")
    wait_for(lambda: not leader.survivors() + follower.survivors())


def rendezvous(index, port):
    topology = Topology.detect(3, index, 1, "127.0.0.1", port, environ={})
    return Rendezvous(topology, {}, Bounds(join=1))


def test_a_master_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(LaunchError, match=f"port {port}: Address already in use.*--master_port"):
            rendezvous(0, port).gather([], store_port=0)


def test_two_servers_with_one_index_are_refused():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    links = []
    with ThreadPoolExecutor() as pool:
        twins = [pool.submit(rendezvous(1, port).join) for _ in range(2)]
        with pytest.raises(LaunchError, match="two servers were started with --server_index 1"):
            rendezvous(0, port).gather(links, store_port=0)
    for channel in [twin.result() for twin in twins] + [link.channel for link in links]:
        channel.close()
