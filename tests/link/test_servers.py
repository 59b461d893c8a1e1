"""Three servers in network namespaces, with one slow link."""

import re
import shutil
import subprocess

import pytest

from tests.link.runs import ran_of
from tests.namespaces import network_hosts
from tests.tool import start

pytestmark = pytest.mark.slow


def limit_rate(sender, receiver, rate):
    rules = f"""qdisc add dev eth0 root handle 1: htb
class add dev eth0 parent 1: classid 1:1 htb rate {rate} quantum 1500
filter add dev eth0 parent 1: protocol ip u32 match ip dst {receiver.address} flowid 1:1
"""
    limiting = subprocess.run(
        sender.command("tc", "-batch", "-"), input=rules, text=True, capture_output=True
    )
    if limiting.returncode:
        pytest.skip(f"cannot limit a link's rate: {limiting.stderr.strip()}")


@pytest.mark.skipif(not shutil.which("tc"), reason="limiting a link's rate needs tc")
def test_the_rate_limited_pair_is_named(tmp_path):
    flags = ["link", "--parts", "pairs", "--sizes", "32K", "32K", "--server_num", 3, "--dev_num", 1]
    with network_hosts(3) as hosts:
        limit_rate(hosts[2], hosts[1], "200mbit")
        flags += ["--master_ip", hosts[0].address, "--server_index"]
        started = [start(tmp_path, *flags, index, host=host) for index, host in enumerate(hosts)]
        leader, *followers = map(ran_of, started)
    assert re.findall("WEAK  (.*):", leader.text) == ["rank 2 -> rank 1 (between servers)"], leader.text
    assert [ran.status for ran in (leader, *followers)] == [1, 1, 1]
    assert [ran.text for ran in followers] == ["", ""]
    [row] = leader.rows(weak=1, size_bytes=2**20)
    # No load on the machine can make it faster than the limit, so this also shows that arrival is timed.
    assert (row["sender"], row["receiver"]) == ("2", "1") and float(row["gb_per_s"]) < 0.026
