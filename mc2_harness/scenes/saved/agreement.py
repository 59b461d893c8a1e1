"""A bad file on one rank ends the case on all of them, with no rank left waiting."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mc2_harness.devices.communicators import Group
from mc2_harness.scenes.saved.manifest import BadFile


@dataclass
class BadFiles(Exception):
    message: str
    ranks: list[int]


@contextmanager
def together(group: Group) -> Iterator[None]:
    """Raises BadFiles on every rank if the block raises BadFile on any. The block must not communicate."""
    problem = None
    try:
        yield
    except BadFile as error:
        problem = str(error)
    problems = group.share(problem)
    if culprits := [rank for rank, each in enumerate(problems) if each]:
        raise BadFiles(problems[culprits[0]], culprits)
