"""The rule that separates a weak link from short noise."""

from collections.abc import Callable, Collection, Iterator, Mapping
from statistics import median

from mc2_harness.tools.link.figures import Direction, WeakLink

# Healthy links inside one A3 pod differ by a factor of 1.33, and a link at half its width by 2.
SLOWER = 1.5
SLOW_ROUNDS_TO_CONFIRM = 16
NORMAL_ROUNDS_TO_CLEAR = 4


def weak_links(
    size: int,
    times: Mapping[Direction, float],
    kind_of: Callable[[Direction], str],
    measure: Callable[[Direction], float],
    known: Collection[Direction] = (),
) -> Iterator[WeakLink]:
    """`times` only selects the suspects. New measurements decide, so short noise marks no link as weak."""
    for kind in sorted({kind_of(route) for route in times}):
        routes = sorted((route for route in times if kind_of(route) == kind), key=times.__getitem__)
        # Not the median: one bad card or cable can slow most routes of a small launch.
        reference = routes[(len(routes) - 1) // 4]
        for route in sorted(routes):
            is_suspect = times[route] > SLOWER * times[reference] and route not in known
            if is_suspect and (rounds := _confirming_rounds(route, reference, measure)):
                own, others = map(median, zip(*rounds, strict=True))
                yield WeakLink(route, size, own, reference, others)


def _confirming_rounds(
    suspect: Direction, reference: Direction, measure: Callable[[Direction], float]
) -> list[tuple[float, float]] | None:
    """The two take turns, so that other load slows both. None means that the suspect is normal."""
    rounds: list[tuple[float, float]] = []
    while (slow := sum(own > SLOWER * other for own, other in rounds)) < SLOW_ROUNDS_TO_CONFIRM:
        if len(rounds) - slow == NORMAL_ROUNDS_TO_CLEAR:
            return None
        rounds.append((measure(suspect), measure(reference)))
    return rounds
