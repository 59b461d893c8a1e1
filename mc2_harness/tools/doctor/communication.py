"""The steps that test the ranks together: their collectives, and their return after one is killed."""

import os
import signal
import socket

from mc2_harness.engine.workers import Worker, open_ranks
from mc2_harness.launch.bounds import LaunchError
from mc2_harness.launch.channel import Json
from mc2_harness.launch.cluster import Cluster
from mc2_harness.launch.outcome import Outcome
from mc2_harness.launch.topology import LOOPBACK
from mc2_harness.op_interface.layout import Layout
from mc2_harness.results.ascend_logs.codes import explanation_in, meaning
from mc2_harness.tools.doctor.causes import CHECK_CARDS, FREE_PORT, PORT_CODES, SEND_ARCHIVE
from mc2_harness.tools.doctor.checkup import Checkup, Suspect
from mc2_harness.tools.link.collectives import COLLECTIVES, divisible_size, measure_collective

_BYTES = 1 << 18
_SECONDS_EACH = 0.05
_BASE_PORT = "HCCL_IF_BASE_PORT"
_CHECK_LINKS = "Check the links with `mc2-test link`, and the HCCL_* variables."


def check_collectives(checkup: Checkup) -> None:
    try:
        _try_collectives(checkup)
    except LaunchError as error:
        known = explanation_in(str(error))
        if not (known and known.code in PORT_CODES):
            raise
        with socket.create_server((LOOPBACK, 0)) as unused:
            port = str(unused.getsockname()[1])
        checkup.add("FAIL", str(error), Suspect.INSTALL, f"{FREE_PORT} The later steps try {port}.")
        os.environ[_BASE_PORT] = checkup.known.variables[_BASE_PORT] = port
        _try_collectives(checkup)


def _try_collectives(checkup: Checkup) -> None:
    with open_ranks(checkup.config, _handle) as cluster:
        for name in COLLECTIVES:
            if (outcome := _run(checkup, cluster, {"collective": name})).kind != "done":
                checkup.add("FAIL", f"{name}: {_explained(outcome)}", Suspect.INSTALL, _CHECK_LINKS)
                return
    backend = "HCCL" if checkup.config.device == "npu" else "gloo"
    checkup.conclude(f"{len(COLLECTIVES)} collectives of {backend} are exact on {checkup.known.ranks} ranks")


def check_recovery(checkup: Checkup) -> None:
    victim = checkup.known.ranks - 1
    with open_ranks(checkup.config, _handle) as cluster:
        killed = _run(checkup, cluster, {"collective": COLLECTIVES[0], "victim": victim})
        # A device may end the other ranks too, when their peer is gone.
        if killed.kind != "crash" or victim not in killed.culprits:
            what = f"rank {victim} was killed, but the tool reported: {killed.message or 'nothing'}"
            checkup.add("FAIL", what, Suspect.TOOL, SEND_ARCHIVE)
        try:
            after = _run(checkup, cluster, {"collective": COLLECTIVES[0]})
        except LaunchError as error:
            advice = f"{CHECK_CARDS} If they are free by now, raise MC2_RELEASE_TIMEOUT."
            checkup.add("FAIL", f"after a kill, {error}", Suspect.INSTALL, advice)
            return
    if after.kind != "done":
        checkup.add("FAIL", f"after a kill, {_explained(after)}", Suspect.INSTALL, CHECK_CARDS)
        return
    if cluster.late_start:
        advice = (
            "No action is needed: runs wait for the card, up to MC2_RELEASE_TIMEOUT. "
            "Each crash or timeout costs that time."
        )
        what = f"a card frees slowly. After a kill, {cluster.late_start}"
        checkup.add("WARN", what, Suspect.INSTALL, advice)
    checkup.conclude(f"rank {victim} was killed, and new workers took over")


def _run(checkup: Checkup, cluster: Cluster, task: Json) -> Outcome:
    layout = Layout(checkup.known.ranks)
    return next(cluster.run(layout.size, layout, [task], checkup.config.timeout))


def _explained(outcome: Outcome) -> str:
    return outcome.message + meaning("\n".join(report.exception_text for report in outcome.reports))


def _handle(worker: Worker, task: Json) -> Json:
    device, group = worker.rank.device, worker.rank.group
    size = divisible_size(_BYTES, group.size)
    measure_collective(device, group, task["collective"], size, _SECONDS_EACH)
    if "victim" in task:
        if group.rank == task["victim"]:
            os.kill(os.getpid(), signal.SIGKILL)
        # The others are then ended in the middle of their work, as after a real crash.
        measure_collective(device, group, task["collective"], size, _SECONDS_EACH)
    return None
