"""The rule, on seeded numbers."""

import random
from itertools import permutations

import pytest

from mc2_harness.tools.link.figures import Direction, LinkRun
from mc2_harness.tools.link.weak_links import weak_links


def named(servers, slowness, seed=0, spikes=0.1, jitter=0.1):
    """Links between servers are 8 times slower by nature. A spike slows one measurement 2 to 10 times."""
    chance, run = random.Random(seed), LinkRun("cpu", "gloo", len(servers), servers=servers)

    def measure(route):
        spike = chance.uniform(2, 10) if chance.random() < spikes else 1
        nature = 100 if servers[route.sender] == servers[route.receiver] else 800
        return nature * slowness.get(route, 1) * spike * chance.lognormvariate(0, jitter)

    times = {Direction(*pair): measure(Direction(*pair)) for pair in permutations(range(len(servers)), 2)}
    return {weak.route for weak in weak_links(1024, times, run.kind_of, measure)}


TWO_SERVERS = [0] * 4 + [1] * 4


@pytest.mark.parametrize(("spikes", "jitter"), [(0, 0.02), (0.1, 0.1), (0.3, 0.3)])
def test_sound_links_are_not_named_however_noisy(spikes, jitter):
    assert not any(named(TWO_SERVERS, {}, seed, spikes, jitter) for seed in range(100))


@pytest.mark.parametrize("route", [Direction(1, 2), Direction(6, 3)])
def test_a_link_at_half_speed_is_named_among_its_own_kind(route):
    assert all(named(TWO_SERVERS, {route: 2}, seed, 0, 0.03) == {route} for seed in range(50))


def test_a_very_slow_link_is_named_through_noise():
    assert all(named(TWO_SERVERS, {(1, 2): 12}, seed) == {(1, 2)} for seed in range(50))


def test_links_that_differ_by_design_are_not_named():
    far = {route: 1.33 for route in permutations(range(4), 2) if route[0] // 2 != route[1] // 2}
    assert not named([0] * 4, far, spikes=0, jitter=0.02)


def test_one_bad_server_of_three_is_named_though_it_slows_most_routes():
    slowed = {route: 5 for route in permutations(range(3), 2) if 2 in route}
    assert named([0, 1, 2], slowed, spikes=0) == set(slowed)


def test_a_suspect_is_cleared_by_fresh_measurements():
    times = {Direction(0, 1): 100, Direction(1, 0): 5000}
    assert not list(weak_links(1024, times, lambda _: "", lambda _: 100))
    assert [weak.route for weak in weak_links(1024, times, lambda _: "", times.get)] == [(1, 0)]
    assert not list(weak_links(1024, times, lambda _: "", times.get, known=[Direction(1, 0)]))
