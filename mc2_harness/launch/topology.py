"""Which ranks this process owns and where its leader is, from the server flags and torchrun's variables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from mc2_harness.errors import InputError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 50001
MOST_RANKS = 1024


@dataclass(frozen=True)
class Topology:
    server_num: int = 1
    server_index: int = 0
    fixed_world_size: int | None = None
    first_rank: int = 0
    first_local_rank: int = 0
    # None under plain python on one server, where any number of ranks can be started.
    owned_count: int | None = None
    ranks_on_server: int | None = None
    master_ip: str = LOOPBACK
    master_port: int = DEFAULT_PORT
    # Set when torchrun's own store holds the master port: the leader publishes its own under this key.
    agent_key: str | None = None
    torchrun_pid: int | None = field(default=None, compare=False)

    @classmethod
    def detect(
        cls,
        server_num: int = 1,
        server_index: int = 0,
        dev_num: int = 0,
        master_ip: str | None = None,
        master_port: int | None = None,
        environ: Mapping[str, str] = os.environ,
    ) -> "Topology":
        _check_ranges(server_num, server_index, dev_num, master_port)
        torchrun = _from_torchrun(environ) if "TORCHELASTIC_RUN_ID" in environ else None
        if torchrun:
            _check_agreement(torchrun, server_num, server_index, dev_num)
            dev_num = torchrun.ranks_on_server or 0
        if server_num == 1 or (torchrun and torchrun.server_num > 1):
            return torchrun or cls()
        if not dev_num:
            raise InputError(f"--server_num {server_num} needs --dev_num, the number of ranks on each server")
        if not master_ip:
            raise InputError(f"--server_num {server_num} needs --master_ip, the address of server 0")
        local = torchrun or cls(owned_count=dev_num, ranks_on_server=dev_num)
        return replace(
            local,
            server_num=server_num,
            server_index=server_index,
            fixed_world_size=server_num * dev_num,
            first_rank=server_index * dev_num + local.first_local_rank,
            master_ip=master_ip,
            master_port=master_port or DEFAULT_PORT,
            agent_key=None,
        )

    @property
    def is_leader(self) -> bool:
        """True in the one process that prints and writes the record."""
        return self.first_rank == 0

    @property
    def is_server_head(self) -> bool:
        """True in one process of each server."""
        return self.first_local_rank == 0

    def owned_ranks(self, size: int) -> range:
        """The ranks that this process supervises when the first `size` ranks run."""
        return range(self.first_rank, min(size, self.first_rank + (self.owned_count or size)))

    def local_rank(self, rank: int) -> int:
        return rank - self.first_rank + self.first_local_rank

    def local_size(self, size: int) -> int:
        """How many of the first `size` ranks run on this server."""
        return min(self.ranks_on_server or size, self.local_rank(size))


def _from_torchrun(environ: Mapping[str, str]) -> Topology:
    servers = int(environ["GROUP_WORLD_SIZE"])
    shares_store = environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Topology(
        server_num=servers,
        server_index=int(environ["GROUP_RANK"]),
        fixed_world_size=int(environ["WORLD_SIZE"]),
        first_rank=int(environ["RANK"]),
        first_local_rank=int(environ["LOCAL_RANK"]),
        owned_count=1,
        ranks_on_server=int(environ["LOCAL_WORLD_SIZE"]),
        master_ip=environ["MASTER_ADDR"] if servers > 1 else LOOPBACK,
        master_port=int(environ["MASTER_PORT"]),
        agent_key=f"mc2-test/{environ.get('TORCHELASTIC_RESTART_COUNT')}" if shares_store else None,
        torchrun_pid=os.getppid(),
    )


def _check_ranges(server_num: int, server_index: int, dev_num: int, master_port: int | None) -> None:
    if server_num < 1:
        raise InputError(f"--server_num must be at least 1, not {server_num}")
    if not 0 <= server_index < server_num:
        raise InputError(
            f"--server_index {server_index} does not fit --server_num {server_num}: servers count from 0"
        )
    if dev_num < 0:
        raise InputError(f"--dev_num cannot be negative: {dev_num}")
    if server_num * dev_num > MOST_RANKS:
        raise InputError(f"--server_num times --dev_num is above the limit of {MOST_RANKS} ranks")
    if master_port is not None and not 0 < master_port < 65536:
        raise InputError(f"--master_port must be from 1 to 65535, not {master_port}")


def _check_agreement(torchrun: Topology, server_num: int, server_index: int, dev_num: int) -> None:
    if dev_num not in (0, torchrun.ranks_on_server):
        raise InputError(
            f"--dev_num {dev_num} contradicts torchrun's --nproc_per_node={torchrun.ranks_on_server}"
        )
    both_span_servers = server_num > 1 and torchrun.server_num > 1
    if both_span_servers and (server_num, server_index) != (torchrun.server_num, torchrun.server_index):
        raise InputError(
            f"--server_num {server_num} --server_index {server_index} contradicts torchrun, which makes this "
            f"node {torchrun.server_index} of {torchrun.server_num}. Give --nnodes or --server_num, not both"
        )
