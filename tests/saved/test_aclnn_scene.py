"""aclnn_golden, aclnn and compare on the cpu device. Each case is named after how it is spoilt."""

import shutil

import numpy as np
import pytest

from tests.saved.benches import ALL_REDUCE, GATHER, Bench, case, not_passed
from tests.tool import ROOT

pytestmark = pytest.mark.slow

RESULT = "output/1/output_npu.bin"
SPOILERS = {
    "changed_result": lambda bench, name: bench.change(name, RESULT),
    "cut_result": lambda bench, name: bench.cut(name, RESULT),
    "changed_input": lambda bench, name: bench.change(name, "input/1/x2.bin"),
    "cut_input": lambda bench, name: bench.cut(name, "input/1/x1.bin"),
    "changed_cascade": lambda bench, name: bench.change(name, "output/1/output_hccl.bin"),
    "cut_manifest": lambda bench, name: bench.cut(name, "input/1/manifest.txt"),
    "lost_manifest": lambda bench, name: bench.file(name, "input/1/manifest.txt").unlink(),
    "lost_inputs": lambda bench, name: shutil.rmtree(bench.file(name, "input")),
    "partly_rewritten": lambda bench, name: bench.change(name, RESULT, 1, "uint16"),
    "lost_folder": lambda bench, name: shutil.rmtree(bench.file(name)),
}
NAMES = ["saved_again", "old_result", "untouched", "other_program", "edited_row", "a b/../$(c)", *SPOILERS]
CASES = [*map(case, NAMES), case("gather", GATHER, gather_output=True)]


@pytest.fixture(scope="module")
def bench(tmp_path_factory, programs):
    bench = Bench(tmp_path_factory.mktemp("spoilt"), CASES, programs)
    assert not not_passed(bench.run("aclnn_golden"))
    assert not list(bench.folder.glob("*_result.csv"))
    assert not not_passed(bench.run("one_hccl_aclnn"))
    for name, spoil in SPOILERS.items():
        spoil(bench, name)
    bench.change("gather", "output/0/gatherout_npu.bin", 1, "uint16")
    bench.change("other_program", RESULT, 1, "uint16")
    bench.file("other_program", "output/0/output_npu.bin").touch()
    bench.write(
        [case("edited_row", cells={"seed": 5}) if each == case("edited_row") else each for each in CASES]
    )
    bench.run("aclnn_golden", "--xlsx", "books/aclnnMatmulAllReduce.xlsx", "--cases", 1, 2)
    for path in bench.file("saved_again", "output").rglob("*"):
        path.touch()  # as a copy of the folder may
    for path in bench.file("old_result", "output").rglob("*.stale"):
        path.rename(path.with_suffix(""))
    return bench


@pytest.fixture(scope="module")
def records(bench):
    before = bench.snapshot()
    compared = bench.run("compare")
    assert bench.snapshot() == before
    return {"compare": compared, "aclnn": bench.run("aclnn"), "before": before}


@pytest.mark.parametrize("scene", ["compare", "aclnn"])
def test_one_changed_element_fails_on_its_rank(records, scene):
    record = records[scene]["changed_result"]
    assert (record.status, record.ranks, record.wrong_outputs[0].wrong_elements) == ("FAIL", [1], 1)
    assert record.fault == "isolated"
    assert (records[scene]["gather"].status, records[scene]["gather"].ranks) == ("FAIL", [0])


@pytest.mark.parametrize("scene", ["compare", "aclnn"])
@pytest.mark.parametrize(
    ("name", "reason", "ranks"),
    [
        ("cut_result", "output_npu.bin has 764 bytes, expected 768", [1]),
        ("changed_input", "x2.bin has changed since it was saved", [1]),
        ("cut_input", "x1.bin has 8188 bytes, expected 8192", [1]),
        ("changed_cascade", "output_hccl.bin has changed", [1]),
        ("cut_manifest", "manifest.txt is cut short", [1]),
        ("lost_manifest", "cannot read", [1]),
        ("lost_inputs", "cannot read", [0, 1]),
        ("partly_rewritten", "is from an earlier run", [0]),
        ("lost_folder", "run the aclnn_golden scene first", [0, 1]),
        ("edited_row", "is stale", [0, 1]),
    ],
)
def test_stale_and_cut_files_are_errors(records, scene, name, reason, ranks):
    record = records[scene][name]
    assert (record.status, record.ranks) == ("ERROR", ranks)
    assert reason in record.message


def test_results_of_earlier_inputs_are_never_judged(records):
    assert "cannot read" in records["compare"]["saved_again"].message
    assert "older than the inputs" in records["compare"]["old_result"].message
    for name in ("saved_again", "old_result"):
        assert (records["aclnn"][name].status, records["aclnn"][name].notes) == ("PASS", [])


@pytest.mark.parametrize(("name", "runs"), [("untouched", True), ("other_program", False)])
def test_the_program_runs_afresh_unless_another_wrote_the_results(bench, records, name, runs):
    record, path = records["aclnn"][name], bench.file(name, RESULT)
    assert record.status == "PASS"
    assert (path.stat().st_mtime_ns != records["before"][path]) == runs
    assert any("not run here" in note for note in record.notes) != runs


def test_a_name_stays_inside_bin_path(bench, records):
    assert records["aclnn"]["a b/../$(c)"].status == "PASS"
    assert len(list(bench.folder.glob("bin_path/a_b_c~*/input/0/x1.bin"))) == 1


def test_the_files_hold_the_product(bench):
    def read(path, *shape):
        return np.fromfile(bench.file("untouched", path), "float16").reshape(shape).astype("float64")

    total = sum(read(f"input/{r}/x1.bin", 16, 256) @ read(f"input/{r}/x2.bin", 256, 24) for r in (0, 1))
    assert np.allclose(
        np.fromfile(bench.file("untouched", "output/1/output_cpu.bin"), "float32"), total.ravel()
    )
    assert np.array_equal(read(RESULT, 16, 24), total.astype("float16"))
    assert np.allclose(read("output/1/output_hccl.bin", 16, 24), total, atol=0.05)


def test_a_program_that_fails_is_that_cases_failure(tmp_path, programs):
    names = ["fails", "crashes", "hangs", "writes_nothing", "works"]
    bench = Bench(tmp_path, list(map(case, names)), tmp_path)
    wrapper = tmp_path / "mc2_golden"
    wrapper.write_text(
        f"""#!/bin/sh
        case "$2" in */writes_nothing) exit 0;; esac
        {programs}/mc2_golden "$@"
        case "$2" in
            */fails) echo out of luck; exit 255;;
            */crashes) kill -SEGV $$;;
            */hangs) sleep 600;;
        esac"""
    )
    wrapper.chmod(0o755)
    bench.run("aclnn_golden")
    records = bench.run("aclnn", "--timeout", 4)
    assert [records[name].status for name in names] == ["ERROR", "CRASH", "TIMEOUT", "ERROR", "PASS"]
    assert "out of luck" in records["fails"].message
    assert [path.parents[2].name for path in tmp_path.glob(f"bin_path/*/{RESULT}")] == ["works"]


def test_format_1_is_still_read(tmp_path, programs):
    cells = {
        "case_name": "frozen",
        "input_tensor_shape": [[2, 4], [3, 4], [3]],
        "input_tensor_dtype": ["fp16"] * 3,
        "input_tensor_range": [(-1, 1)] * 3,
        "is_trans_b": 1,
        "is_bias": 1,
    }
    bench = Bench(tmp_path, [(ALL_REDUCE, cells)], programs)
    shutil.copytree(ROOT / "tests/saved/format_1", bench.file("frozen"))
    assert bench.run("aclnn")["frozen"].status == "PASS"
