"""Opens each visible card with no communicator, so that a dead one is named and the others are used."""

import os
import re

from mc2_harness.devices.choice import CHIPS
from mc2_harness.devices.npu import Npu
from mc2_harness.launch.channel import Json
from mc2_harness.launch.cluster import Cluster
from mc2_harness.launch.rank_context import RankContext
from mc2_harness.launch.worker import Handler
from mc2_harness.op_interface.limits import Target, release_numbers
from mc2_harness.results.ascend_logs.codes import meaning, summarize
from mc2_harness.tools.doctor.causes import CHECK_CARDS, SEND_ARCHIVE
from mc2_harness.tools.doctor.checkup import Checkup, Suspect

_VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
_USUAL_RANKS = (8, 4, 2, 1)
_PORT_RANGES = ("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE")


def check_cards(checkup: Checkup) -> None:
    known, wanted = checkup.known, checkup.config.world_size
    numbers = re.findall(r"\d+", os.environ.get(_VISIBLE, "")) or list(map(str, range(known.cards)))
    answers = _open_all(checkup)
    sound = [numbers[card] for card, answer in answers.items() if "chip" in answer]
    advice = f"{CHECK_CARDS} Leave it out with {_VISIBLE}={','.join(sound)}." if sound else CHECK_CARDS
    for card, answer in answers.items():
        if "error" in answer:
            what = f"card {numbers[card]} does not work: {answer['error']}"
            checkup.add("FAIL", what, Suspect.INSTALL, advice)
    if not sound:
        return
    if len(sound) < known.cards:
        known.variables[_VISIBLE] = ",".join(sound)
    chip = next(answer["chip"] for answer in answers.values() if "chip" in answer)
    known.target = Target(chip, known.versions["cann"])
    known.ranks = next(ranks for ranks in (wanted, *_USUAL_RANKS) if ranks and ranks <= len(sound))
    if wanted not in (None, known.ranks):
        what = f"--world_size {wanted} needs more than the {len(sound)} card(s) that work"
        checkup.add("FAIL", what, Suspect.INSTALL, f"Lower it, or check {_VISIBLE}.")
    _check_chip(checkup)
    checkup.conclude(f"{len(sound)} of {known.cards} work, chip {chip}; the steps use {known.ranks}")


def _check_chip(checkup: Checkup) -> None:
    chip, cann = checkup.known.target.family, checkup.known.target.cann
    if chip not in CHIPS:
        checkup.add("WARN", f"the limits of the chip {chip} are unknown", Suspect.TOOL, SEND_ARCHIVE)
    is_before_9_1 = () < release_numbers(cann) < (9, 1)
    for name in _PORT_RANGES:
        if name in os.environ and chip == "910B" and is_before_9_1:
            what = f"{name} is set, which CANN {cann} forbids for MC2 operators on a 910B"
            checkup.add("WARN", what, Suspect.INSTALL, "Unset it.")


def _open_all(checkup: Checkup) -> dict[int, Json]:
    """Each card's chip or error. If one ends its process, the cards that had not answered are tried again."""
    config, cards, answers = checkup.config, checkup.known.cards, dict[int, Json]()
    config.import_torch()
    with Cluster(config.topology, _start) as cluster:
        while pending := [card for card in range(cards) if card not in answers]:
            [outcome] = cluster.run(cards, None, [pending], config.timeout)
            for card in pending:
                if outcome.results[card]:
                    answers[card] = outcome.results[card]
                elif outcome.kind == "timeout":
                    answers[card] = {"error": f"it did not open within {config.timeout:g} s"}
                elif card in (set(outcome.culprits) & set(pending) or pending):
                    answers[card] = {"error": outcome.message}
    return dict(sorted(answers.items()))


def _start(context: RankContext, setup: Json) -> Handler:
    def open_card(cards: Json) -> Json:
        if context.rank not in cards:
            return None
        try:
            card = Npu(context.rank)
            return {"chip": card.model or card.chip}
        except Exception as error:
            text = str(error.__cause__ or error)
            return {
                "error": summarize(text).removeprefix(f"card {context.rank} does not work: ") + meaning(text)
            }

    return open_card
