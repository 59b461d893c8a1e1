import pytest

from mc2_harness.cli.main import main
from mc2_harness.results.ascend_logs.engram import events, likely_culprit


def timeout(rank, tag=4, source="engram_fetch_grad_arch35.h"):
    return f"[{source}:80] timeout, tag={tag}, rankId={rank}, aivId=3, elapsed=60000001 us"


def failed_write(rank, peer):
    return f"WriteWithNotifyNbi failed, ret=1, tag=ExTok_data, rankId={rank}, dstRank={peer}"


def described(*lines):
    return list(events(lines))[-1].description


def test_tags_are_decoded_per_operator():
    assert "credit counter" in described(timeout(0, tag=1))
    forward = described("launch EngramFetch", timeout(0, tag=1, source="common.h"))
    assert "opening barrier" in forward and "credit" not in forward
    unnamed = described(timeout(0, tag=1, source="common.h"))
    assert "opening barrier" in unnamed and "credit counter" in unnamed
    assert described(timeout(0, tag=3, source="engram_fetch_train_arch35.h")).endswith("tag 3")
    assert "does not say" in described("timeout, rankId=1, aivId=0, elapsed=60000001 us")


def test_assertions_are_decoded():
    assert "sort the ids" in described("sort-phase UB pool overflow: sortUb=9, availableForPool=8")
    assert "do not fit" in described("UB pool overflow: pool=9, permanent=1, ubSize=8")


@pytest.mark.parametrize(
    ("lines", "world_size", "ranks"),
    [
        ([timeout(0), timeout(1), timeout(3)], None, [2]),
        ([timeout(0), timeout(1), timeout(2)], 4, [3]),
        ([timeout(0), timeout(1), timeout(2)], None, []),
        ([timeout(7)], None, []),
        ([timeout(0), timeout(1, tag=1), timeout(2), timeout(3)], 4, [1]),
        ([timeout(0), timeout(1, tag=3)], 2, []),
        ([timeout(0), timeout(1)], 2, []),
        ([timeout(0), failed_write(1, peer=0)], 2, [1]),
        ([failed_write(0, peer=3), failed_write(1, peer=3), timeout(2)], 4, [3]),
        (["invalid rankSize: commContext=2, tiling=4"], None, []),
    ],
)
def test_the_likely_culprit(lines, world_size, ranks):
    assert likely_culprit(list(events(lines)), world_size).ranks == ranks


def test_a_folder_of_all_ranks_logs_is_explained(tmp_path, capsys):
    for rank in (0, 2, 3):
        (tmp_path / f"device-{rank}").mkdir()
        (tmp_path / f"device-{rank}/device-1.log").write_text(timeout(rank, tag=2))
    routine = b"[INFO] GE(1,):2025-03-04-05:06:07.001.002 error code is 161002"
    (tmp_path / "console.txt").write_bytes(b"\xff\nerror code is 507034\n" + routine)
    assert main(["explain", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "507034 (kernel)" in output and "console.txt:2:" in output and "161002" not in output
    assert "ranks 0, 2-3: EngramFetchGrad timed out waiting for all ranks' flags" in output
    assert "Likely culprit: rank 1 " in output
    assert main(["explain", str(tmp_path), "--world_size", "3"]) == 2


def test_an_empty_folder_and_a_missing_file_are_told_apart(tmp_path, capsys):
    assert main(["explain", str(tmp_path)]) == 0
    assert main(["explain", str(tmp_path / "absent")]) == 2
    output = capsys.readouterr()
    assert "No known error in 0 file(s)" in output.out and "does not exist" in output.err


@pytest.mark.parametrize(
    ("line", "said", "not_said"),
    [
        (timeout(4294967295), "rank unknown", "4294967295"),
        ("Task run failed, sqe_type=1(aicpu), errType=0x1(task exception)", "AI CPU", "out of range"),
        ("An exception occurred during AICPU execution", "AI CPU", "out of range"),
        ("Task run failed, sqe_type=0(ffts), errType=0x1(task exception)", "out of range", "AI CPU"),
    ],
)
def test_what_a_line_is_taken_for(tmp_path, capsys, line, said, not_said):
    (tmp_path / "log").write_text(line)
    assert main(["explain", str(tmp_path / "log")]) == 0
    output = capsys.readouterr().out
    assert said in output and not_said not in output.replace(line, "")  # the line itself is quoted
