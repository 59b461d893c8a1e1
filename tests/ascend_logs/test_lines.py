from datetime import datetime, timedelta, timezone
from pathlib import Path

from mc2_harness.results.ascend_logs.lines import LogLine, attach, error_lines, log_root, parse

START = datetime(2025, 3, 4, 5, 6, 7)
HOST, DEVICE = "debug/plog/plog-10_1.log", "device-0/device-99_1.log"


def at(seconds):
    return START + timedelta(seconds=seconds)


def line(seconds, text, pid=10, level="ERROR"):
    time = at(seconds)
    return f"[{level}] OP({pid},):{time:%Y-%m-%d-%H:%M:%S}.{time.microsecond // 1000:03}.000 {text}"


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\r\n".join(lines).encode("latin-1"))


def last_words(lines):
    return [text.split()[-1] for text in lines]


def attached(root, windows):
    cases = attach(error_lines(root, at(0), at(100)), [(at(start), at(end)) for start, end in windows])
    return [(last_words(case.plog), last_words(case.device)) for case in cases]


def test_a_line_is_parsed():
    parsed = parse("[WARNING] HCCL(7, python3):2025-03-04-05:06:07.001.002 [a.cc:1] text")
    assert parsed == LogLine("WARNING", "HCCL", 7, at(0.001002), "[a.cc:1] text")
    assert parse("[ERROR] HCCL(7,):2025-13-04-05:06:07.001.002 no such month") is None
    assert parse("plain text") is None


def test_only_errors_of_this_time_and_these_processes_are_read(tmp_path):
    others = line(-1, "early"), line(1, "[ERROR] \xff", level="INFO"), line(1, "foreign", pid=11)
    write(tmp_path / HOST, *others, line(2, "ours"), line(6, "late"))
    write(tmp_path / DEVICE, line(8, "delayed", pid=99), line(60, "unrelated", pid=99))
    found = error_lines(tmp_path, at(0).astimezone(timezone(timedelta(hours=8))), at(5), pids={10})
    assert [error.located for error in found] == [
        f"{tmp_path / HOST}:4:{line(2, 'ours')}",
        f"{tmp_path / DEVICE}:1:{line(8, 'delayed', pid=99)}",
    ]
    assert error_lines(tmp_path / "absent", at(0), at(5)) == []


def test_each_line_goes_to_at_most_one_case(tmp_path):
    write(tmp_path / HOST, line(0.5, "a"), line(1, "edge"), line(3, "between"), line(5.5, "c"))
    write(tmp_path / DEVICE, line(1.5, "b"), line(9, "delayed"), line(50, "unrelated"))
    assert attached(tmp_path, [(5, 6), (0, 1), (1, 2)]) == [
        (["c"], ["delayed"]),
        (["a"], []),
        (["edge"], ["b"]),
    ]


def test_a_late_device_line_goes_to_the_case_that_faulted(tmp_path):
    write(tmp_path / HOST, line(0.5, "error code is 507035"), line(3.2, "errno[161002]"))
    write(tmp_path / DEVICE, line(3.5, "late"), line(20.5, "own"))
    assert [device for _, device in attached(tmp_path, [(0, 1), (3, 4), (20, 21)])] == [["late"], [], ["own"]]


def test_the_log_root_follows_canns_variables():
    assert log_root({"ASCEND_PROCESS_LOG_PATH": "/a", "ASCEND_WORK_PATH": "/b"}) == Path("/a")
    assert log_root({"ASCEND_WORK_PATH": "/b"}) == Path("/b/log")
    assert log_root({}) == Path.home() / "ascend/log"
