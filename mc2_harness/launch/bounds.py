"""How long a launch waits for things other than a task, and the error when it gives up."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields

from mc2_harness.errors import InputError


class LaunchError(InputError):
    """The ranks cannot be started, or cannot go on."""


@dataclass(frozen=True)
class Bounds:
    """Seconds. The variable MC2_<NAME>_TIMEOUT overrides each."""

    join: float = 600  # for every server to arrive
    silence: float = 60  # for a server that has stopped answering
    start: float = 600  # for workers to open their devices and communicators
    release: float = 60  # for cards and ports that ended workers held
    compile: float = 1800  # for all of one task's pauses of the clock
    stop: float = 30  # for workers to run their exit callbacks

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> "Bounds":
        variables = {bound.name: f"MC2_{bound.name.upper()}_TIMEOUT" for bound in fields(cls)}
        return cls(**{name: _seconds(key, environ[key]) for name, key in variables.items() if key in environ})


def _seconds(variable: str, text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise InputError(f"{variable} must be a number of seconds above 0 and up to 86400, not {text!r}")
    return seconds
