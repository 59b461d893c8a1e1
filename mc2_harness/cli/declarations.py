"""The operators, for commands that read their declarations and start no rank."""

import argparse
from typing import TYPE_CHECKING

from mc2_harness.cli.flags import rank_count
from mc2_harness.devices.choice import CHIPS, import_torch

if TYPE_CHECKING:
    from mc2_harness.op_interface.loading import Operators


def declared_operators(args: argparse.Namespace) -> "Operators":
    """Imports torch, without torch_npu. Import whatever needs torch only after this."""
    import_torch("cpu", "")
    from mc2_harness.op_interface.loading import load_operators

    return load_operators()


def add_scope_flags(parser: argparse.ArgumentParser, ranks: str) -> None:
    """`ranks` is the help of --world_size."""
    parser.add_argument("--world_size", type=rank_count, help=ranks)
    parser.add_argument("--soc", nargs=1, choices=CHIPS, type=str.upper, default=[], help="default: any chip")
