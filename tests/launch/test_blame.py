"""The rules for naming a culprit, on reports that are hard to bring about with gloo."""

from mc2_harness.launch.blame import blame
from mc2_harness.launch.outcome import RankReport

LATE = "HCCL function error EI0002: the wait execution of the Notify register times out"
GONE = "[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4242"


def reports(*ranks):
    return [RankReport(rank, **fields) for rank, fields in enumerate(ranks)]


def raised(text):
    return {"state": "raised", "exception_type": "RuntimeError", "exception_text": text}


def at(state="running", **collectives):
    return {"state": state, "collectives": collectives}


def test_nobody_is_named_when_all_wait_alike():
    for state in ("running", "silent"):
        assert blame(reports(*[at(state)] * 4), "5 s") == (
            "timeout",
            [],
            "ranks 0-3 did not finish within 5 s; it is not known which rank caused it",
        )


def test_ranks_that_gave_up_waiting_make_a_timeout_of_the_one_they_waited_for():
    assert blame(reports(raised(LATE), at(), raised(LATE)), None) == (
        "timeout",
        [1],
        "rank 1 did not finish before ranks 0, 2 gave up waiting",
    )


def test_nobody_is_named_when_every_rank_gave_up():
    assert blame(reports(raised(LATE), raised(LATE)), None) == (
        "timeout",
        [],
        f"every rank gave up waiting: rank 0 raised RuntimeError: {LATE}",
    )


def test_a_lost_peer_is_not_the_fault_of_the_rank_that_reports_it():
    assert blame(reports(raised(GONE), raised("bad"), raised(GONE)), None)[:2] == ("error", [1])
    assert blame(reports(raised(GONE), raised(GONE)), None)[:2] == ("error", [])


def test_a_rank_held_up_in_one_group_is_not_blamed_for_being_late_in_another():
    ranks = at(tp01=1, ep02=1), at(tp01=1, ep13=1), at(tp23=1, ep02=0), at(tp23=0, ep13=0)
    assert blame(reports(*ranks), "5 s").culprits == [3]


def test_the_rank_that_gathers_is_not_blamed_for_waiting_one_step_behind():
    ranks = at(device=1, host=1), at(device=2, host=0), *[at(device=1, host=2)] * 2
    assert blame(reports(*ranks), "5 s").culprits == [1]


def test_the_rank_in_an_extra_collective_is_blamed_while_the_others_wait_elsewhere():
    waiting = at(device=1, host=1)
    assert blame(reports(waiting, at(device=2, host=0), waiting), "5 s").culprits == [1]


def test_two_ranks_that_wait_for_each_other_do_not_show_which_is_wrong():
    ranks = at(world=1), at(world=1), at(world=0, tp23=1), at(world=1, tp23=0)
    assert blame(reports(*ranks), "5 s").culprits == []


def test_two_ranks_out_of_step_do_not_show_which_is_wrong():
    assert blame(reports(at("returned", world=1), at(world=2)), None)[:2] == ("error", [])


def test_a_message_is_one_short_line_that_names_every_culprit():
    verdict = blame(reports(raised("long\n" * 9000), raised("other")), None)
    assert verdict.message.endswith("... (also rank 1, differently)")
    assert len(verdict.message) < 600
    assert "\n" not in verdict.message
