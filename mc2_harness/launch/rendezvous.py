"""How supervisors find the leader, and how it checks that they all mean the same run."""

import itertools
import json
import math
import os
import socket
import time
from collections.abc import Mapping

import psutil
from torch.distributed import TCPStore

from mc2_harness.launch.bounds import Bounds, LaunchError
from mc2_harness.launch.channel import Channel, Json, Message, readable
from mc2_harness.launch.processes import Child, private
from mc2_harness.launch.tcp_store import connect_store, fork_store
from mc2_harness.launch.topology import LOOPBACK, Topology
from mc2_harness.launch.worker import Network
from mc2_harness.launch.worker_pool import Link
from mc2_harness.results.wording import name_ranks

_RETRY_SECONDS = 0.05
_CONNECT_SECONDS = 5.0
_REFUSAL_SECONDS = 5.0  # for the remaining servers to arrive and learn why the run is refused
_HELLO_BYTES = 1 << 26
_SHOWN_LENGTH = 80
_meeting_numbers = itertools.count()


class Rendezvous:
    def __init__(self, topology: Topology, identity: Mapping[str, Json], bounds: Bounds) -> None:
        self._topology = topology
        self._bounds = bounds
        layout = {"the number of servers": topology.server_num, "the world size": topology.fixed_world_size}
        self._identity = json.loads(json.dumps({**layout, **identity}))
        self._port_key = f"{topology.agent_key}/{next(_meeting_numbers)}"
        self._master = f"{topology.master_ip}:{topology.master_port}"

    def start_store(self) -> tuple[Child, int]:
        listener = self._listen(0)
        port = listener.getsockname()[1]
        return fork_store(listener), port

    def gather(self, links: list[Link], store_port: int) -> Network:
        """The leader's side. Adds each follower to `links` as it comes, so that a failure can reach it."""
        topology = self._topology
        if topology.owned_count != topology.fixed_world_size:
            with self._listen(0 if topology.agent_key else topology.master_port) as listener:
                if topology.agent_key:
                    self._agent_store().set(self._port_key, str(listener.getsockname()[1]))
                self._admit(listener, links)
        # The master's name may mean loopback to the master itself, so use the address that others reached.
        remote = [link.channel.socket.getsockname()[0] for link in links if link.server_index]
        address = remote[0] if remote else LOOPBACK
        for link in links:
            link.channel.send(
                "welcome", store_port=store_port, address=None if link.server_index else address
            )
        for link in links:
            # No order may arrive in one read with the welcome.
            if next(iter(link.channel), {}).get("kind") != "joined":
                raise LaunchError(f"lost the connection to {link}")
        return Network(address, store_port, _interface_with(address))

    def join(self) -> Channel:
        """A follower's side. The leader answers with a welcome or an end."""
        topology = self._topology
        # The head prints its server's error, so it must give up first: torchrun kills all when one exits.
        deadline = time.monotonic() + self._bounds.join + (0 if topology.is_server_head else _REFUSAL_SECONDS)
        port = self._published_port(deadline) if topology.agent_key else topology.master_port
        while True:
            try:
                channel = self._channel(
                    socket.create_connection((topology.master_ip, port), _CONNECT_SECONDS)
                )
                break
            except OSError as error:
                self._wait_to_retry(deadline, error.strerror or str(error))
        ranks = topology.owned_ranks(topology.fixed_world_size or 0)
        channel.send("hello", server=topology.server_index, ranks=list(ranks), identity=self._identity)
        return channel

    def await_answer(self, leader: Channel) -> Message:
        deadline = time.monotonic() + self._bounds.join + self._bounds.silence
        while leader.is_open and readable([leader], deadline - time.monotonic()):
            if messages := leader.receive():
                return messages[-1]
        raise LaunchError(f"server 0 at {self._master} did not admit server {self._topology.server_index}")

    def _admit(self, listener: socket.socket, links: list[Link]) -> None:
        topology, size = self._topology, self._topology.fixed_world_size or 0
        missing = set(range(size)) - set(topology.owned_ranks(size))
        deadline = time.monotonic() + self._bounds.join
        listening = Channel(listener)
        unidentified: list[Channel] = []
        refusal = None
        while missing and (left := deadline - time.monotonic()) > 0:
            for channel in readable([listening, *unidentified], left):
                if channel is listening:
                    unidentified.append(self._channel(listener.accept()[0]))
                    continue
                messages = channel.receive()
                if not messages and channel.is_open and len(channel.unread) < _HELLO_BYTES:
                    continue
                unidentified.remove(channel)
                match messages:
                    case [
                        {"server": int(server), "ranks": [int(first), *_] as ranks, "identity": dict(theirs)}
                    ]:
                        links.append(Link(channel, server, first))
                        refusal = refusal or self._refusal_reason(server, theirs, first in missing)
                        missing -= set(range(first, first + len(ranks)))
                    case _:
                        channel.close()
            if refusal:
                deadline = min(deadline, time.monotonic() + _REFUSAL_SECONDS)
        for channel in unidentified:
            channel.close()
        if refusal or missing:
            raise LaunchError(refusal or self._missing_ranks_text(missing))

    def _refusal_reason(self, server: int, theirs: Message, is_expected: bool) -> str | None:
        # A process leaves out what only its server's head knows.
        for key in (key for key in self._identity if key in theirs):
            if difference := _difference(theirs[key], self._identity[key]):
                return f"server {server} and server 0 disagree on {key}{difference}"
        return None if is_expected else f"two servers were started with --server_index {server}"

    def _missing_ranks_text(self, ranks: set[int]) -> str:
        topology, who = self._topology, name_ranks(ranks)
        per_server = topology.ranks_on_server or 1
        if topology.server_num > 1 and topology.server_num * per_server == topology.fixed_world_size:
            servers = sorted({rank // per_server for rank in ranks})
            who = f"{', '.join(f'server {server}' for server in servers)} ({who})"
        return f"{who} did not arrive at {self._master} within {self._bounds.join:g} s"

    def _published_port(self, deadline: float) -> int:
        store = self._agent_store()
        try:
            # A blocking wait would ignore Ctrl-C, and torch 2.1 has no `check`. An unset key counts as 0.
            while not (port := store.add(self._port_key, 0)):
                self._wait_to_retry(deadline, "rank 0 has not started")
            return port
        except RuntimeError as error:
            raise LaunchError(f"lost the connection to torchrun on server 0 at {self._master}") from error

    def _agent_store(self) -> TCPStore:
        try:
            return connect_store(self._topology.master_ip, self._topology.master_port, self._bounds.silence)
        except (OSError, RuntimeError) as error:
            raise LaunchError(f"cannot reach torchrun on server 0 at {self._master}") from error

    def _wait_to_retry(self, deadline: float, reason: str) -> None:
        if time.monotonic() > deadline:
            raise LaunchError(
                f"server 0 did not answer at {self._master} within {self._bounds.join:g} s: {reason}"
            )
        time.sleep(_RETRY_SECONDS)

    def _listen(self, port: int) -> socket.socket:
        topology = self._topology
        # Under --nnodes, server 0 may know itself as loopback while the others use its real address.
        is_local = topology.master_ip == LOOPBACK and not (topology.agent_key and topology.server_num > 1)
        family = socket.AF_INET6 if ":" in topology.master_ip else socket.AF_INET
        try:
            address = (LOOPBACK if is_local else "", port)
            return private(socket.create_server(address, family=family, backlog=socket.SOMAXCONN))
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise LaunchError(
                f"cannot listen on port {port}: {reason}. Choose another --master_port"
            ) from error

    def _channel(self, connection: socket.socket) -> Channel:
        """The kernel watches the peer, so a dead server is noticed however busy or idle we are."""
        silence = self._bounds.silence
        connection.settimeout(silence)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, math.ceil(silence / 6)),
            (socket.TCP_KEEPINTVL, math.ceil(silence / 6)),
            (socket.TCP_USER_TIMEOUT, math.ceil(silence * 1000)),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        return Channel(private(connection))


def follower_network(leader: Channel, welcome: Message) -> Network:
    address = welcome["address"] or leader.socket.getsockname()[0]
    network = Network(leader.socket.getpeername()[0], welcome["store_port"], _interface_with(address))
    leader.send("joined")
    return network


def _interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if address in [one.address for one in found]), None)


def _difference(theirs: Json, ours: Json) -> str | None:
    """The end of a sentence that shows where two values differ; None when they do not."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        differences = ((key, _difference(theirs.get(key), ours.get(key))) for key in ours | theirs)
        return next((f", {key}{difference}" for key, difference in differences if difference), None)
    shown = [json.dumps(value, sort_keys=True, ensure_ascii=False) for value in (theirs, ours)]
    if shown[0] == shown[1]:
        return None
    return ": " + " against ".join(
        text if len(text) <= _SHOWN_LENGTH else f"{text[:_SHOWN_LENGTH]}..." for text in shown
    )
