"""An argument parser whose refusals are errors like any other."""

import argparse
import re
from typing import Any, NoReturn

from mc2_harness.cli import terminal
from mc2_harness.errors import InputError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # An unknown argument is echoed, and may be a database address with a password.
        message = re.sub(r"://\S*@", "://***@", message)
        raise InputError(f"{message} (see {self.prog} --help)")

    def print_help(self, file: Any = None) -> None:
        if terminal.speaks_for_server():
            print(self.format_help(), end="", file=file, flush=True)
