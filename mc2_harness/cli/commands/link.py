"""Measures latency and throughput between ranks, checks every byte, and names weak links."""

import argparse
import os
import re

from mc2_harness.cli import flags
from mc2_harness.cli.terminal import warn
from mc2_harness.engine.config import DEFAULT_SCENE, RunConfig
from mc2_harness.errors import InputError
from mc2_harness.launch.topology import Topology
from mc2_harness.scenes.table import SCENES
from mc2_harness.tools.link.figures import KIB, MIB, PARTS, Direction, size_text
from mc2_harness.tools.link.settings import BUDGETS, DATA_OP_TYPES, MOST_PAIRED_RANKS, LinkSettings

_DEFAULT_RANKS = 8
_MOST_THREADS = 32
_LARGEST_BLOCK = 256 * MIB


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,9}) ?([KM])(I?B)?", text.upper())
    size = int(found[1]) * {"K": KIB, "M": MIB}[found[2]] if found else 0
    if not 0 < size <= _LARGEST_BLOCK:
        raise argparse.ArgumentTypeError(f"expected a size from 1K to {_LARGEST_BLOCK // MIB}M, not {text!r}")
    return size


def _threads(text: str) -> int:
    if not 1 <= flags.count(text) <= _MOST_THREADS:
        raise argparse.ArgumentTypeError(f"expected 1 to {_MOST_THREADS} threads, not {text}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what is measured").add_argument
    add("--parts", nargs="+", choices=PARTS, help="default: all that the transport has")
    add(
        "--sizes",
        nargs=2,
        type=_size,
        default=(32 * KIB, 16 * MIB),
        metavar=("FIRST", "LAST"),
        help="sizes double from FIRST up to LAST (default: 32K 16M)",
    )
    add(
        "--pair",
        nargs=2,
        type=flags.count,
        metavar=("FROM", "TO"),
        help="the transfers' ranks (default: 0 1)",
    )
    add("--threads", type=_threads, help="threads that make the transfers (default: 1)")
    budgets = ", ".join(f"{seconds:g} on the {device}" for device, seconds in BUDGETS.items())
    add(
        "--time-budget",
        type=flags.seconds,
        metavar="SECONDS",
        help=f"the time for each measurement (default: {budgets})",
    )
    add("--transport", choices=("torch", "memfabric"), default="torch", help="default: torch (HCCL or gloo)")
    add("--data_op_type", choices=DATA_OP_TYPES, help="how MemFabric moves data (default: sdma)")
    flags.add_rank_flags(parser, unit="figure", kernels=False)


def run(args: argparse.Namespace) -> int:
    topology = flags.topology_of(args)
    ranks = topology.fixed_world_size or args.world_size or _DEFAULT_RANKS
    if args.world_size not in (None, ranks) and topology.is_leader:
        warn(f"--world_size {args.world_size} is ignored: this launch has {ranks} ranks")
    parts, route, sizes = _parts(args, ranks), _route(args, ranks), _sizes(*args.sizes)
    way, threads = args.data_op_type or "sdma", args.threads or 1
    if threads > 1:
        # In torch_npu's one launch queue, a call that waits for its peer holds up the other threads' calls.
        os.environ.setdefault("TASK_QUEUE_ENABLE", "0")
    config = RunConfig(
        SCENES[DEFAULT_SCENE], requested_device=args.device, soc=args.soc, timeout=args.timeout
    )
    config.import_torch()
    device = config.device
    budget = args.time_budget or BUDGETS[device]
    if budget >= args.timeout:
        raise InputError(
            f"a --time-budget of {budget:g} s needs a --timeout above it, not {args.timeout:g} s"
        )
    settings = LinkSettings(device, args.transport, way, parts, route, sizes, threads, budget)
    _require_memory(settings, topology, ranks)
    from mc2_harness.cli.link_run import benchmark

    return benchmark(settings, topology, ranks, args.out, args.timeout)


def _parts(args: argparse.Namespace, ranks: int) -> tuple[str, ...]:
    offered = [part for part in PARTS if args.transport == "torch" or part != "collectives"]
    asked = args.parts or offered
    if not set(asked) <= set(offered):
        raise InputError("MemFabric has no collectives: measure them with --transport torch")
    if args.data_op_type and args.transport != "memfabric":
        raise InputError("--data_op_type needs --transport memfabric")
    if (args.pair or args.threads) and "transfers" not in asked:
        raise InputError("--pair and --threads apply to the transfers, which --parts leaves out")
    if "pairs" in asked and ranks > MOST_PAIRED_RANKS:
        raise InputError(
            f"the pairs of up to {MOST_PAIRED_RANKS} ranks can be measured, not of {ranks}: "
            "leave them out with --parts, or take a few servers at a time"
        )
    return tuple(part for part in PARTS if part in asked)


def _route(args: argparse.Namespace, ranks: int) -> Direction:
    if ranks < 2:
        raise InputError("a link needs 2 ranks or more")
    route = Direction(*args.pair or (0, 1))
    if route.sender == route.receiver or max(route) >= ranks:
        raise InputError(f"--pair takes two different ranks from 0 to {ranks - 1}")
    return route


def _sizes(first: int, last: int) -> tuple[int, ...]:
    if first > last:
        raise InputError(f"--sizes: the first, {size_text(first)}, is above the last, {size_text(last)}")
    return tuple(first << doubling for doubling in range((last // first).bit_length()))


def _require_memory(settings: LinkSettings, topology: Topology, ranks: int) -> None:
    from mc2_harness.engine.memory import available_bytes

    needed, available = settings.host_bytes(topology.local_size(ranks)), available_bytes()
    if needed > available:
        raise InputError(
            f"this needs about {needed / 2**30:,.1f} GiB of host memory, and {available / 2**30:,.1f} GiB "
            "are available: lower --sizes or --threads"
        )
