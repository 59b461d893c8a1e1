"""Flags that several commands share, and what they turn into."""

import argparse
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from mc2_harness.devices.choice import CHIPS, configure_dfx, configure_hccl, import_torch, sign_of_ascend
from mc2_harness.errors import InputError
from mc2_harness.launch.topology import MOST_RANKS, Topology
from mc2_harness.scenes.settings import Settings
from mc2_harness.scenes.table import SCENES, Scene

if TYPE_CHECKING:
    from mc2_harness.engine.books import Books


def count(text: str) -> int:
    """A whole number, 0 or more."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def rank_count(text: str) -> int:
    if not 1 <= count(text) <= MOST_RANKS:
        raise argparse.ArgumentTypeError(f"expected 1 to {MOST_RANKS} ranks, not {text}")
    return int(text)


def shard(text: str) -> tuple[int, int]:
    index, _, parts = text.partition("/")
    if not (index.isdecimal() and parts.isdecimal() and int(index) < int(parts)):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 0 to N-1, such as 0/4, not {text!r}")
    return int(index), int(parts)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text}")
    return float(text)


def add_case_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("cases")
    add = group.add_argument
    add("--xlsx", nargs="+", type=Path, required=True, metavar="FILE", help="workbooks, or folders of them")
    add("--sheet", help="default: the first sheet")
    add(
        "--cases",
        "--num",
        nargs="+",
        type=count,
        default=[],
        metavar="N",
        help="one case, or the first and last",
    )
    add("--ep", type=count, default=0, help="ranks in each expert-parallel group; needs --tp")
    add("--tp", type=count, default=0, help="ranks in each tensor-parallel group; needs --ep")


def add_rank_flags(parser: argparse.ArgumentParser, unit: str = "case", kernels: bool = True) -> None:
    add = parser.add_argument_group("ranks").add_argument
    add("--device", choices=("auto", "npu", "cpu"), default="auto", help="auto: npu on any sign of Ascend")
    add("--world_size", type=rank_count, help="ranks to start under plain python")
    add("--soc", choices=CHIPS, type=str.upper, help="the chip; a detected one overrides it")
    parser.set_defaults(kernels=None)
    if kernels:
        add("--kernels", type=Path, metavar="FILE.py", help="its functions replace kernels of the same name")
    add("--timeout", type=seconds, default=300.0, metavar="SECONDS", help=f"per {unit} (default: 300)")
    add("--out", type=Path, default=Path(), metavar="DIR", help="where every output goes (default: here)")

    add = parser.add_argument_group("several servers").add_argument
    add("--server_num", type=count, default=1, help="how many servers there are")
    add("--server_index", type=count, default=0, help="this one's number, from 0")
    add("--dev_num", type=count, default=0, help="ranks on each server")
    add("--master_ip", help="the address of server 0")
    add("--master_port", type=count, help="its port (default: 50001)")


def topology_of(args: argparse.Namespace) -> Topology:
    return Topology.detect(args.server_num, args.server_index, args.dev_num, args.master_ip, args.master_port)


def case_numbers(args: argparse.Namespace) -> list[int]:
    if len(args.cases) > 2:
        raise InputError(f"--cases takes one number, or a first and a last, not {len(args.cases)} numbers")
    return list(args.cases)


def books_of(args: argparse.Namespace, topology: Topology) -> "Books":
    """One process of each server reads the workbooks, so that the servers can compare them."""
    from mc2_harness.engine.books import Books, read_books

    numbers = case_numbers(args)
    return read_books(args.xlsx, args.sheet, numbers) if topology.is_server_head else Books()


def choose_device(args: argparse.Namespace, scene: Scene = SCENES["npu"]) -> Settings:
    """Settles the device and imports torch for it. Import whatever needs torch only after this."""
    if args.kernels and not (args.kernels.is_file() and os.access(args.kernels, os.R_OK)):
        raise InputError(f"--kernels {args.kernels}: no such file, or it cannot be read")
    sign = "--device npu is given" if args.device == "npu" else sign_of_ascend(args.soc)
    device = "npu" if sign and args.device != "cpu" and not scene.on_cpu else "cpu"
    if device == "npu":
        configure_hccl(args.timeout, deterministic=scene.purpose == "determinism")
        if scene.purpose == "dfx":
            configure_dfx(args.out / "log")
    import_torch(device, sign or "")
    return Settings(device, scene, args.out, args.timeout, args.soc, args.kernels)
