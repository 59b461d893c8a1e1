"""The whole command on two servers that share no folder."""

import socket

import pytest

from tests.namespaces import network_hosts
from tests.sweeps.books import ALL_REDUCE, KERNELS, book, case, deed
from tests.tool import records_in, rows_of, start, statuses

pytestmark = pytest.mark.slow

BOOK = f"{ALL_REDUCE}.xlsx"


def server_flags(index, ranks, address):
    return ["--server_num", 2, "--server_index", index, "--dev_num", ranks, "--master_ip", address]


def test_a_crash_on_the_other_server_costs_one_case(tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        book(folder, [deed("segfault"), case("next"), case("one_server", world_size=2)])
    with network_hosts(2) as hosts:
        flags = [
            ["--xlsx", BOOK, "--kernels", KERNELS, *server_flags(i, 2, hosts[0].address)] for i in (0, 1)
        ]
        runs = [start(folders[i], *flags[i], host=hosts[i], torchrun=2 * i) for i in (0, 1)]
        assert [run.wait().status for run in runs] == [1, 1]
    records = records_in(folders[0])
    assert statuses(records) == {"segfault": "CRASH", "next": "PASS", "one_server": "PASS"}
    assert records["segfault"].ranks == [3]
    assert len(rows_of(folders[0] / f"{ALL_REDUCE}_result.csv")) == 4 + 4 + 2
    assert not list(folders[1].glob("*.csv"))


@pytest.mark.parametrize(
    ("flags", "seed", "comment", "named"),
    [
        (["--scene", "dfx"], 1, "", '--scene: "dfx" against "npu"'),
        (["--dev_num", 2], 1, "", "the world size: 4 against 2"),
        ([], 2, "", f"cases, {ALL_REDUCE} case 2"),
        ([], 1, "# rebuilt", "the content of --kernels"),
    ],
)
def test_servers_that_differ_are_refused_by_name(tmp_path, unused_port, flags, seed, comment, named):
    runs = []
    for index, (more, own_seed, own_comment) in enumerate([([], 1, ""), (flags, seed, comment)]):
        folder = tmp_path / str(index)
        book(folder, [case("same"), case("other", seed=own_seed)])
        (folder / "kernels.py").write_text(KERNELS.read_text() + own_comment)
        words = ["--xlsx", folder / BOOK, "--kernels", "kernels.py", "--master_port", unused_port]
        runs.append(start(folder, *words, *server_flags(index, 1, "127.0.0.1"), *more))
    for run in runs:
        assert run.wait().status == 2 and f"error: server 1 and server 0 disagree on {named}" in run.stderr


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
