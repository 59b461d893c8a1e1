"""Folders with no manifest, as the established tool leaves them, and the offline report."""

import os

import numpy as np
import pytest
from openpyxl import load_workbook

from tests.saved.benches import GATHER, Bench, case, not_passed

pytestmark = pytest.mark.slow

NAMES = ["right", "wrong", "cut", "all_cut", "other_reference", "old_result"]
REPORT = "script/op_precision_stat.py"


def report_rows(path):
    header, *rows = load_workbook(path).active.values
    return [dict(zip(header, row, strict=True)) for row in rows]


def verdicts(path):
    found = {}
    for row in report_rows(path):
        found.setdefault(row["case_name"], []).append(row["result"])
    return found


@pytest.fixture(scope="module")
def established(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("established"), list(map(case, NAMES)))
    reference, other = np.random.default_rng(1).normal(0, 7, (2, 16 * 24)).astype("float32")
    for name in NAMES:
        for rank in (0, 1):
            for path, values in {
                f"input/{rank}/x1.bin": np.zeros(16 * 256, "float16"),
                f"output/{rank}/output_cpu.bin": other if name == "other_reference" else reference,
                **{
                    f"output/{rank}/output{end}.bin": reference.astype("float16")
                    for end in ("_hccl", "_npu", "")
                },
            }.items():
                bench.file(name, path).parent.mkdir(parents=True, exist_ok=True)
                values[: 100 if name == "all_cut" else None].tofile(bench.file(name, path))
    for result in ("output/1/output_npu.bin", "output/1/output.bin"):
        bench.change("wrong", result)
        bench.cut("cut", result)
    os.utime(bench.file("old_result", "output/1/output_npu.bin"), (1, 1))
    return bench


@pytest.mark.parametrize("scene", ["compare", "aclnn"])
def test_a_folder_with_no_manifest_is_judged(established, scene):
    records = established.run(scene)
    assert [records[name].status for name in NAMES] == ["PASS", "FAIL", "ERROR", "ERROR", "ERROR", "ERROR"]
    assert records["wrong"].ranks == [1]
    assert "do not come from the same inputs" in records["other_reference"].message
    assert "not run here" in " ".join(records["right"].notes)


def test_ranks_beyond_the_world_size_are_not_overlooked(established):
    assert "more than 1 ranks" in not_passed(established.run("compare", "--world_size", 1))["wrong"]


def test_the_report_takes_dtypes_from_the_case_list(established):
    rows = [f"{name},x,\"('float16','float16',)\",\"((),(),)\",()\r\n" for name in NAMES[:3] + NAMES[4:5]]
    (established.folder / "MC2.csv").write_text("testcase_name,bin_name\r\n" + "".join(rows), "utf-8-sig")
    assert established.python(REPORT, "--data_path=bin_path").status == 1
    assert verdicts(established.folder / "test_result/MC2.xlsx") == {
        "right": ["PASS", "PASS"],
        "wrong": ["PASS", "ERROR"],
        "cut": ["PASS", "ERROR"],
        "other_reference": ["ERROR", "ERROR"],
        "all_cut": ["ERROR"],
        "old_result": ["ERROR"],
    }


KERNELS = """
import torch.distributed as dist
from mc2_harness import process_group

def npu_mm_all_reduce_base(x1, x2, hcom):
    y = (x1.float() @ x2.float()).to(x1.dtype)
    dist.all_reduce(y, group=process_group(hcom))
    if len(y) == 17:
        y[3, 3] += 5
    return y.T.contiguous() if len(y) == 18 else y
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    cases = [case("=right"), case("wrong", m=17), case("transposed", m=18), case("changed")]
    bench = Bench(tmp_path_factory.mktemp("mc2_save"), [*cases, case("gather", GATHER, gather_output=True)])
    (bench.folder / "kernels.py").write_text(KERNELS)
    (bench.folder / "MC2.csv").write_text("left by an earlier run")
    records = bench.run("one_hccl_mc2_save_npu", "--kernels", "kernels.py")
    assert list(not_passed(records)) == ["transposed"]
    bench.change("changed", "output/0/output.bin")
    return bench


def test_the_case_list_is_overwritten(saved):
    lines = (saved.folder / "MC2.csv").read_bytes().decode().split("\r\n")
    assert lines[0] == "\ufefftestcase_name,bin_name,output_dtypes,stc_outputs,input_data_ranges"
    assert lines[1] == (
        "gather,fp16_fp16-16_256_256_24,\"('float16','float16',)\","
        '"((),(),)","([(-1.0, 1.0), (-1.0, 1.0)])"'
    )
    assert len(lines) == 7


def test_the_report_finds_the_wrong_kernel_and_the_changed_file(saved):
    assert saved.python(REPORT, "--label", "night").status == 1
    path = saved.folder / "test_result/MC2_night.xlsx"
    found = verdicts(path)
    assert {name for name in found if "ERROR" in found[name]} == {"wrong", "changed", "transposed"}
    assert (len(found), len(found["gather"])) == (5, 4)
    assert {row["device"] for row in report_rows(path) if row["result"] == "PASS"} == {"cpu"}
    assert all(
        row["largest relative error (ratio)"] > 10 for row in report_rows(path) if row["case_name"] == "wrong"
    )
    assert {cell.data_type for cell in load_workbook(path).active["A"]} == {"s"}
    assert saved.python(REPORT, "--case", "=right,gather").status == 0


def test_compare_judges_what_mc2_save_left(saved):
    statuses = {name: record.status for name, record in saved.run("compare").items()}
    assert statuses == {
        "=right": "PASS",
        "gather": "PASS",
        "wrong": "FAIL",
        "changed": "FAIL",
        "transposed": "ERROR",
    }


def test_cpu_scenes_save_the_reference_of_small_and_large_cases(tmp_path):
    cases = [
        case("small", GATHER, gather_output=True),
        case("large", GATHER, m=300, n=500, gather_output=True),
    ]
    bench = Bench(tmp_path, cases)
    assert not not_passed(bench.run("cpu"))
    references = {
        name: np.fromfile(bench.file(name, "output/1/output_cpu.bin"), "float32")
        for name in ("small", "large")
    }
    bench.run("aclnn_golden")
    for name, reference in references.items():
        left = np.fromfile(bench.file(name, "output/1/gather_output_cpu.bin"), "float32").reshape(-1, 256)
        right = np.fromfile(bench.file(name, "input/1/x2.bin"), "float16").reshape(256, -1)
        assert np.allclose(reference, (left.astype("float64") @ right).ravel(), rtol=0, atol=1e-4)
