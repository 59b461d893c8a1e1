"""Whatever stops a run, resuming it leaves each case once in the record and in every CSV file."""

import fcntl
import itertools
import os
import resource
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from mc2_harness.errors import InputError
from mc2_harness.results import files, journal
from mc2_harness.results.store import load_run
from tests.results.processes import child, holding
from tests.results.samples import OP, record, writer

RESULT = f"{OP}_result.csv"


def sweep(out, cases=2, identity="night"):
    with writer(out, resume=True, identity=identity) as run:
        for number in range(1, cases + 1):
            case = record(number)
            if run.is_pending(case.workbook, case.sheet, number, case.fingerprint, 2, failed_too=False):
                run.append(case)


def assert_each_case(out, times=1, cases=2):
    names = [f"case_{number}" for number in range(1, cases + 1)] * times
    runs = [folder for folder in out.glob("runs/2*") if (folder / "run.json").exists()]
    assert sum(len((run / "results.jsonl").read_text().splitlines()) for run in runs) == len(names)
    assert Counter(r.case_name for run in runs for r in load_run(run).records) == Counter(names)
    assert Counter((out / "case_name.csv").read_text().splitlines()) == Counter(names)
    rows = [f"{name},{rank},PASS" for name in names for rank in (0, 1)]
    assert Counter((out / RESULT).read_text().splitlines()) == Counter(rows)


def sweep_killed_at(step, out):
    """Dies by SIGKILL just before the given one of the calls that open or change a file."""
    steps = itertools.count()

    def watch(frame, event, function):
        changes = event == "c_call" and function.__name__ in ("open", "write", "truncate", "replace")
        if changes and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    sweep(out)


@pytest.mark.parametrize("neighbour", [False, True])
@pytest.mark.slow
def test_a_kill_at_any_step(tmp_path, neighbour):
    for step in itertools.count():
        out = tmp_path / str(step)
        process = child(sweep_killed_at, step, out)
        process.join()
        if neighbour:
            # It writes the very bytes that the dead run was about to, at the same offsets.
            sweep(out, identity="neighbour")
        sweep(out)
        assert_each_case(out, times=1 + neighbour)
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0 and step > 30


@pytest.mark.parametrize("neighbour", [False, True])
@pytest.mark.parametrize("file", ["results.jsonl", "case_name.csv", RESULT])
def test_a_kill_in_the_middle_of_a_write(tmp_path, file, neighbour):
    def torn_sweep():
        write = journal.Journal._write

        def tear(self, append):
            write(self, append)
            if append.file.endswith(file) and "case_2" in append.text:
                os.truncate(tmp_path / append.file, append.offset + len(append.content) - 4)
                os.kill(os.getpid(), signal.SIGKILL)

        journal.Journal._write = tear
        sweep(tmp_path)

    child(torn_sweep).join()
    assert load_run(tmp_path).records[0].case_name == "case_1"
    if neighbour:
        sweep(tmp_path, identity="neighbour")
    sweep(tmp_path)
    assert_each_case(tmp_path, times=1 + neighbour)


@pytest.mark.parametrize("file", ["runs/latest/results.jsonl", RESULT])
def test_a_last_line_that_lost_its_end_is_mended(tmp_path, file):
    sweep(tmp_path, cases=1)
    os.truncate(tmp_path / file, (tmp_path / file).stat().st_size - 5)
    sweep(tmp_path)
    assert_each_case(tmp_path)


def test_a_half_line_that_the_journal_does_not_know_is_dropped(tmp_path):
    sweep(tmp_path, cases=1)
    with (tmp_path / "runs/latest/results.jsonl").open("a") as lines:
        lines.write('{"status": "PA')
    sweep(tmp_path)
    assert_each_case(tmp_path)


def test_rows_that_the_user_removed_stay_away_and_theirs_stay_whole(tmp_path):
    sweep(tmp_path, cases=1)
    (tmp_path / RESULT).write_text("mine,0,FAIL")
    sweep(tmp_path)
    assert (tmp_path / RESULT).read_text() == "mine,0,FAIL\ncase_2,0,PASS\ncase_2,1,PASS\n"


def test_runs_at_once_share_the_files(tmp_path):
    for process in [child(sweep, tmp_path, 40, f"run {index}") for index in range(3)]:
        process.join()
    assert_each_case(tmp_path, times=3, cases=40)


@pytest.mark.parametrize(
    ("obstruct", "clear", "cause"),
    [
        (Path.mkdir, Path.rmdir, "Is a directory"),
        (lambda path: path.symlink_to("/dev/full"), Path.unlink, "No space left on device"),
    ],
)
def test_a_file_that_cannot_be_written_loses_nothing(tmp_path, obstruct, clear, cause):
    obstruct(tmp_path / RESULT)
    for _ in range(2):
        with pytest.raises(InputError, match=f"{RESULT}: {cause}.*--resume"):
            sweep(tmp_path)
    assert len(load_run(tmp_path).records) == 1
    clear(tmp_path / RESULT)
    sweep(tmp_path)
    assert_each_case(tmp_path)


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
def test_a_locked_file_loses_nothing(tmp_path, lock):
    def locked():
        file = (tmp_path / RESULT).open("a")
        lock(file, fcntl.LOCK_EX)
        return file

    with holding(locked), pytest.raises(InputError, match=f"{RESULT}: another program has locked it"):
        sweep(tmp_path)
    sweep(tmp_path)
    assert_each_case(tmp_path)


def test_a_write_that_stops_half_way_leaves_whole_lines(tmp_path):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        with pytest.raises(InputError, match=r"results\.jsonl: File too large"):
            sweep(tmp_path, cases=20)

    process = child(limited)
    process.join()
    assert process.exitcode == 0
    assert (tmp_path / "runs/latest/results.jsonl").read_text().endswith("}\n")
    sweep(tmp_path, cases=20)
    assert_each_case(tmp_path, cases=20)


def fill_a_small_disk(out):
    def mount(options):
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", out], check=True)

    mount("size=48k")
    with pytest.raises(InputError, match="No space left on device"):
        sweep(out, cases=100)
    mount("remount,ro")
    with pytest.raises(InputError, match="Read-only file system"):
        sweep(out, cases=100)
    mount("remount,rw,size=1m")
    sweep(out, cases=100)
    assert_each_case(out, cases=100)


def test_a_disk_that_is_full_and_then_read_only(tmp_path):
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private_mounts, "mount", "-t", "tmpfs", "tmpfs", tmp_path]).returncode:
        pytest.skip("this user may not mount a tmpfs")
    code = "import sys, tests.results.test_journal as t; t.fill_a_small_disk(t.Path(sys.argv[1]))"
    root = Path(__file__).parents[2]
    subprocess.run([*private_mounts, sys.executable, "-c", code, tmp_path], cwd=root, check=True)


def test_an_output_folder_that_is_a_file(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(InputError, match=r"cannot write .*out/runs: Not a directory"):
        sweep(tmp_path / "out")


def test_a_failed_replacement_keeps_the_old_file(tmp_path):
    (tmp_path / "page").write_text("old")
    (tmp_path / ".page.part").symlink_to("/dev/full")
    with pytest.raises(InputError, match="No space left"):
        files.replace_file(tmp_path / "page", b"new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("page", "old")]
