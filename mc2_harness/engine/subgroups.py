"""Cases that several subgroups of ranks run side by side. Each subgroup reaches a verdict of its own."""

from collections.abc import Sequence
from itertools import groupby

from mc2_harness.devices.communicators import Group
from mc2_harness.launch.channel import Json
from mc2_harness.results.record import Result, Status
from mc2_harness.results.wording import name_ranks, shift_ranks


def answer_of_subgroup(result: Result, group: Group) -> Json:
    """The verdict numbers the ranks of its subgroup from 0. Users know them by their numbers in the run."""
    result.ranks = [group.first + rank for rank in result.ranks]
    for output in result.wrong_outputs:
        output.rank += group.first
    result.notes = [shift_ranks(note, group.first) for note in result.notes]
    if result.message and result.status is not Status.SKIP:
        members = name_ranks(range(group.first, group.first + group.size))
        result.message = f"in the subgroup of {members}: {shift_ranks(result.message, group.first)}"
    return result.model_dump(exclude_defaults=True) | {"subgroup": group.first}


def verdicts_of_subgroups(answers: Sequence[Json]) -> list[Result]:
    """From each rank's answer. A run with no subgroups has one."""
    return [
        _first_failure([Result.model_validate(answer) for answer in members])
        for _, members in groupby(answers, lambda answer: answer.get("subgroup"))
    ]


def _first_failure(results: Sequence[Result]) -> Result:
    return next((each for each in results if each.status is not Status.PASS), results[0])


def joined(results: Sequence[Result]) -> Result:
    """One result from each subgroup, in order. The first that is no PASS gives the status and the message."""
    first = _first_failure(results)
    alike = [each for each in results if each.status is first.status]
    result = first.model_copy()
    result.ranks = [rank for each in alike for rank in each.ranks]
    result.wrong_outputs = [output for each in alike for output in each.wrong_outputs]
    result.notes = list(dict.fromkeys(note for each in results for note in each.notes))
    if others := result.ranks[len(first.ranks) :]:
        result.message += f"; also on {name_ranks(others)}"
    if first.repeatable is not None:
        result.repeatable = [same for each in results for same in each.repeatable or ()]
    if first.md5 is not None:
        result.md5 = [digests for each in results for digests in each.md5 or ()]
    if first.same_on_all_ranks:
        result.same_on_all_ranks = all(each.same_on_all_ranks for each in results)
    return result
