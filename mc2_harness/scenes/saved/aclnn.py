"""The aclnn scene: runs a C++ program on the saved inputs, and judges what it writes."""

import fcntl
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

from mc2_harness.engine.run_case import CaseRunner
from mc2_harness.results.files import replace_file
from mc2_harness.results.record import Result, Status
from mc2_harness.scenes.saved.agreement import together
from mc2_harness.scenes.saved.compare import NOT_RUN, judge_folder
from mc2_harness.scenes.saved.folder import CaseFolder
from mc2_harness.scenes.saved.saved_case import SavedCase
from mc2_harness.verdict.rank_case import RankCase

_SOURCES = Path(__file__).parents[3] / "cpp"
_PROGRAMS = {"cpu": "mc2_golden", "npu": "mc2_aclnn_runner"}
_SYMBOL_MISSING = 3
_KILLED_BY_SIGNAL = 128
_LAST_CHARACTERS = 4000


class AclnnRunner(CaseRunner):
    def run(self, case: RankCase, evidence: Path | None) -> Result:
        return judge_folder(CaseFolder(case, self.config), self.config, ["program"], _run_and_judge)


def _run_and_judge(saved: SavedCase) -> Result:
    folder, case = saved.folder, saved.folder.case
    if case.group.anyone(saved.has_foreign("program")):
        result = saved.judge("program")
        result.notes.append(f"{NOT_RUN}, because another program wrote them; delete them to run ours")
        return result
    if case.device.name == "npu" and not saved.manifest.all("call"):
        return Result(
            status=Status.SKIP, message=f"the runner cannot call {case.operator.name}: {folder.form.no_call}"
        )
    if case.device.name == "cpu" and not saved.manifest.all("golden"):
        return Result(status=Status.SKIP, message=f"{case.operator.name} has no C++ golden")
    if case.device.name == "npu":
        with together(case.group):
            folder.check_arguments(saved.manifest)

    folder.remove("program", saved.cascade)
    # Results arrive here first, so that those of a program that fails or is killed are never judged.
    arrivals = folder.path / ".results"
    program = _PROGRAMS[case.device.name]
    with case.rank.pause_clock():
        if case.group.rank == 0:
            _build(case.device.name)
        case.group.anyone(False)  # the others wait here, off the clock
    with case.on_device(program):
        status, text = case.group.share(
            _execute(program, folder.path, arrivals) if case.group.rank == 0 else None
        )[0]
    if status == _SYMBOL_MISSING:
        return Result(status=Status.SKIP, message=text)
    if status < 0 or status - _KILLED_BY_SIGNAL in signal.valid_signals():
        cause = signal.strsignal(abs(status) % _KILLED_BY_SIGNAL)
        return Result(
            status=Status.CRASH, message=f"{program} died: {cause}. {' '.join(text.split())}".strip()
        )
    if status:
        raise RuntimeError(f"{program} failed with status {status}: {text}")
    saved.adopt("program", arrivals / str(case.group.rank))
    result = saved.judge("program")
    result.symbol = folder.form.symbol or case.operator.name
    if case.group.rank == 0:
        shutil.rmtree(arrivals)
    return result


def _folder_of_programs() -> Path:
    return Path(os.environ.get("MC2_CPP_BIN", _SOURCES / "bin"))


def lack_of_program(device: str) -> str | None:
    """Why the device's program neither exists nor can be built."""
    path = _folder_of_programs() / _PROGRAMS[device]
    if path.exists() or ("MC2_CPP_BIN" not in os.environ and (_SOURCES / "make.sh").exists()):
        return None
    return f"there is no {path}: run cpp/make.sh in a checkout, and name its folder in MC2_CPP_BIN"


def _build(device: str) -> None:
    """On first use, in a checkout."""
    script = _SOURCES / "make.sh"
    if lack := lack_of_program(device):
        raise RuntimeError(lack)
    if (_folder_of_programs() / _PROGRAMS[device]).exists():
        return
    with script.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        status, text = _output_of(["bash", str(script)])
    if status:
        raise RuntimeError(f"{script} failed: {text}")


def _execute(program: str, case_path: Path, arrivals: Path) -> tuple[int, str]:
    command = [str((_folder_of_programs() / program).resolve()), "--bin_path", str(case_path.resolve())]
    replace_file(case_path / f"{case_path.name}.sh", os.fsencode(f"{shlex.join(command)}\n"))
    shutil.rmtree(arrivals, ignore_errors=True)
    return _output_of([*command, "--results", str(arrivals.resolve())])


def _output_of(command: list[str]) -> tuple[int, str]:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    return done.returncode, done.stdout.decode(errors="replace").strip()[-_LAST_CHARACTERS:]
