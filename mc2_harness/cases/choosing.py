"""Chooses some of a source's cases, by their numbers or by their names."""

import re
from collections.abc import Sequence

from mc2_harness.cases.case import Case
from mc2_harness.cases.cells import excerpt, plain_text
from mc2_harness.errors import InputError, did_you_mean

Spans = Sequence[tuple[int, int]]
"""The first and the last number of each run of cases. With none, all cases are meant."""


def spans_in(words: Sequence[str]) -> tuple[tuple[int, int], ...]:
    """The words of --cases. Two plain numbers are the first and the last."""
    if len(words) > 2 and all(word.isdecimal() for word in words):
        raise InputError(
            f"--cases takes one number, or a first and a last, not {len(words)} numbers. "
            f"For a list, write {','.join(words)}"
        )
    is_pair = len(words) == 2 and all(word.isdecimal() for word in words)
    text = re.sub(" *- *", "-", plain_text(("-" if is_pair else " ").join(words)))
    items = [re.fullmatch(r"(\d{1,30})(?:-(\d{1,30}))?", item) for item in text.replace(",", " ").split()]
    if words and not (items and all(items)):
        raise InputError(f"--cases: expected a whole number, or a list such as 1,4-5, not {excerpt(text)}")
    return tuple((int(item[1]), int(item[2] or item[1])) for item in items if item)


def numbered(cases: Sequence[Case], spans: Spans, where: str) -> list[Case]:
    """Of one sheet's cases. Each span must hold one."""
    if not spans:
        return list(cases)
    if not cases:
        raise InputError(f"{where} has no cases under its header")
    lowest, highest = cases[0].origin.number, cases[-1].origin.number
    chosen: set[int] = set()
    for first, last in spans:
        if not 1 <= first <= highest:
            raise InputError(f"{where} has no case {first}: its cases are {lowest} to {highest}")
        if last < first:
            raise InputError(f"cases {first} to {last} run backwards: give the smaller number first")
        inside = {case.origin.number for case in cases if first <= case.origin.number <= last}
        if not inside:
            blank = (
                f"case {first} is a blank row" if first == last else f"cases {first} to {last} are blank rows"
            )
            raise InputError(f"{where}: {blank}")
        chosen |= inside
    return [case for case in cases if case.origin.number in chosen]


def named(cases: Sequence[Case], pattern: str) -> list[Case]:
    """Those in whose names the pattern is found. A whole name always matches, whatever signs it holds."""
    try:
        expression = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        if exact := [case for case in cases if case.name == pattern]:
            return exact
        raise InputError(
            f"-k {excerpt(pattern)} is neither a case's name nor a regular expression: {error}"
        ) from None
    found = [case for case in cases if case.name == pattern or expression.search(case.name)]
    if not found:
        hint = did_you_mean(pattern, [case.name for case in cases])
        sheets = ", ".join(dict.fromkeys(case.origin.sheet for case in cases))
        raise InputError(f"-k {excerpt(pattern)} matches none of the {len(cases)} case(s) of {sheets}.{hint}")
    return found
