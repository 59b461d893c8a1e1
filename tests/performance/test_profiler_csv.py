import subprocess
import sys
from pathlib import Path

import pytest

from mc2_harness.errors import InputError
from mc2_harness.scenes.performance.profiler_calls import find_calls
from mc2_harness.scenes.performance.profiler_csv import call_time, read_profile
from tests.performance.profiles import KERNEL_DETAILS, OP_SUMMARY, write_tasks

SCRIPT = Path(__file__).parents[2] / "script" / "profile_times.py"


def calls(tmp_path, tasks, **layout):
    return find_calls(read_profile(write_tasks(tmp_path / "profile.csv", tasks, **layout)).tasks)


def fused_call(start, duration):
    twin = "MatmulAllReduceMc2AicpuKernel"
    return [
        ("MatmulAllReduce", "MatmulAllReduce", "MIX_AIC", start, duration),
        (twin, twin, "AI_CPU", start + 0.7, duration + 2),
    ]


def cascade_call(number, communication):
    start, collective = 20_000 + 1000 * number, "hcom_allReduce_AicpuKernel"
    return [
        ("HcclLaunchAicpuKernel", "HcclLaunchAicpuKernel", "AI_CPU", 100 * number, 80),
        ("aclnnMatmul_MatMulV3", "MatMulV3", "AI_CORE", start, 40.125),
        (f"{collective}_7_{number}_1", collective, "COMMUNICATION", start + 41, communication),
    ]


def filler(start):
    return [("aclnnExp_ExpAiCore_Exp", "Exp", "AI_VECTOR_CORE", start + 10 * i, 9) for i in range(50)]


def test_a_fused_call_leaves_out_its_twin_and_the_filler(tmp_path):
    tasks = [*fused_call(0, 900.5), *filler(1000), *fused_call(2000, 31.007), *fused_call(2100, 32.001)]
    assert calls(tmp_path, tasks).total_us.tolist() == pytest.approx([900.5, 31.007, 32.001], abs=1e-6)


def test_a_cascade_is_its_matmul_and_collective_without_gaps_or_early_launches(tmp_path):
    tasks = [*cascade_call(0, 70), *filler(20_200), *cascade_call(1, 60), *cascade_call(2, 61)]
    found = calls(tmp_path, tasks)
    assert found.total_us.tolist() == pytest.approx([110.125, 100.125, 101.125])
    assert found.communication_us.tolist() == pytest.approx([70, 60, 61])
    assert found.compute_us.tolist() == pytest.approx([40.125] * 3)


@pytest.mark.parametrize("level0", [False, True])
def test_an_older_release_with_a_copy_beside_each_collective(tmp_path, level0):
    copy = ("N/A", "N/A") if level0 else ("TensorMove", "AI_VECTOR_CORE")
    tasks = []
    for number, duration in enumerate([200.5, 300.25]):
        kind = "N/A" if level0 else "hcom_allReduce_"
        tasks.append(("aclnnInplaceCopy", *copy, 1000 * number, 40))
        tasks.append((f"hcom_allReduce__5_{number}_1", kind, "HCCL", 1000 * number + 1, duration))
    found = calls(tmp_path, tasks, header=KERNEL_DETAILS, line_end="\r\n")
    assert found.total_us.tolist() == [200.5, 300.25]
    assert found.call.nunique() == 1


def test_without_a_collective_every_task_is_a_call(tmp_path):
    assert calls(tmp_path, filler(0)).total_us.tolist() == [9] * 50


def test_overlapping_tasks_count_once_to_the_nanosecond(tmp_path):
    tasks = [("a", "a", "AI_CORE", 0, 1), ("b", "b", "HCCL", 0.013, 1), ("c", "c", "AI_CORE", 5, "N/A")]
    time = call_time(read_profile(write_tasks(tmp_path / "profile.csv", tasks)).tasks)
    assert (time.total_us, time.communication_us) == pytest.approx((1.013, 1), abs=1e-9)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "cannot read"),
        (b"\xff\xfe\x00", "cannot read"),
        (OP_SUMMARY.encode(), "is empty"),
        (b"Component,Timestamp(us)\nAPP,1\n", "has no column 'Name' or 'Op Name'"),
    ],
)
def test_an_unusable_profile_is_an_error(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "profile.csv").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        read_profile(tmp_path / "profile.csv")


@pytest.mark.slow
def test_script(tmp_path):
    path = write_tasks(tmp_path / "op_summary.csv", [*fused_call(0, 30.25), *fused_call(100, 31.75)])
    done = subprocess.run([sys.executable, SCRIPT, path], capture_output=True, text=True, check=True)
    assert [line.split()[-1] for line in done.stdout.splitlines()[2:5]] == ["30.2500", "31.7500", "31.0000"]
    refused = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)


HEADER = "Name,Type,Accelerator Core,Start Time(us),Duration(us)\n"


@pytest.mark.parametrize("rows", ["a,a,AI_CORE,1,2,3,4\n", "a,a,AI_CORE,1,2\na,a,AI_CORE,1,2,3,4\n"])
def test_a_row_that_is_longer_than_the_header_is_refused(tmp_path, rows):
    (tmp_path / "profile.csv").write_text(HEADER + rows)
    with pytest.raises(InputError, match="cannot read the profile"):
        read_profile(tmp_path / "profile.csv")


def test_rows_without_a_time_are_counted(tmp_path):
    (tmp_path / "profile.csv").write_text(HEADER + "a,a,AI_CORE,1,2\nb,b,AI_CORE,4,2us\nc,c,AI_CORE\n")
    assert read_profile(tmp_path / "profile.csv").warning.startswith("2 row(s)")
