"""Chooses between a sweep and a subcommand, and turns errors into exit statuses."""

import argparse
import errno
import importlib
import sys
from collections.abc import Sequence

from mc2_harness.cli import commands, terminal
from mc2_harness.cli.parser import Parser
from mc2_harness.errors import InputError, did_you_mean
from mc2_harness.results.exit_status import INTERRUPTED, NOTHING_RAN

CLOSED_PIPE = 141
SUBCOMMANDS = [name for job in commands.BY_JOB.values() for name in job]


def main(argv: Sequence[str]) -> int:
    terminal.open_closed_streams()
    terminal.tolerate_any_text()
    try:
        exit_status = _dispatch(list(argv))
        sys.stdout.flush()
        return exit_status
    except BrokenPipeError:
        terminal.drop_output()
        return CLOSED_PIPE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        terminal.drop_output()
        terminal.fail(f"cannot write {error.filename or 'the output'}: {error.strerror}")
        return NOTHING_RAN
    except InputError as error:
        terminal.fail(str(error))
        return NOTHING_RAN
    except KeyboardInterrupt:
        if terminal.speaks_for_server():
            print("interrupted", file=sys.stderr)
        return INTERRUPTED


def _commands_by_job() -> str:
    return "\n\n".join(
        "\n".join([f"commands to {job}:", *(f"  {name:10}{does}" for name, does in named.items())])
        for job, named in commands.BY_JOB.items()
    )


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0].startswith("-"):
        command = importlib.import_module("mc2_harness.cli.sweep")
        parser = Parser(
            "mc2-test",
            usage="%(prog)s [--xlsx FILE... | --op NAME] [options]\n       %(prog)s COMMAND [--help]",
            description=command.__doc__,
            epilog=_commands_by_job(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
    elif argv[0] in SUBCOMMANDS:
        name = argv.pop(0)
        command = importlib.import_module(f"{commands.__name__}.{name}")
        parser = Parser(f"mc2-test {name}", description=command.__doc__)
    else:
        raise InputError(f"unknown command {argv[0]!r}.{did_you_mean(argv[0], SUBCOMMANDS)}")
    command.add_arguments(parser)
    parser.set_defaults(command=tuple(argv))
    try:
        args = parser.parse_args(argv)
    except InputError as error:
        if hasattr(command, "on_refusal"):
            command.on_refusal(argv, error)
        raise
    exit_status: int = command.run(args)
    return exit_status
