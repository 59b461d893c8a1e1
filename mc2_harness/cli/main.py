"""Chooses between a sweep and a subcommand, and turns errors into exit statuses."""

import errno
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from mc2_harness.cli import commands, terminal
from mc2_harness.cli.parser import Parser
from mc2_harness.errors import InputError, did_you_mean
from mc2_harness.results.exit_status import INTERRUPTED, NOTHING_RAN

CLOSED_PIPE = 141
SUBCOMMANDS = [module.name for module in pkgutil.iter_modules(commands.__path__)]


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


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0].startswith("-"):
        command = importlib.import_module("mc2_harness.cli.sweep")
        epilog = f"Other jobs, each with its own --help: mc2-test {{{', '.join(SUBCOMMANDS)}}}"
        parser = Parser("mc2-test", description=command.__doc__, epilog=epilog)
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
