"""The whole command on kernels that share no code with the selftest's."""

import pytest
import torch

from mc2_harness.cases.writer import write_workbook
from mc2_harness.results.record import Status
from op_class.all_reduce.plain import MatmulAllReduce
from tests.tool import launch, records_in
from tests.verdict import handwritten_kernels
from tests.verdict.handwritten_kernels import FIRST_N, KERNELS

pytestmark = pytest.mark.slow

NAMES = [function.__name__ for function, *_ in KERNELS]
RACE = "reuses_its_buffers_too_early"


def cells_for(name):
    index = NAMES.index(name)
    case = {"m": 40, "k": 300, "dtype": "bf16", "transposed": False, "batch": None, **KERNELS[index][3]}
    cells = MatmulAllReduce.cells(case | {"n": FIRST_N + index + 512 * case.get("large", 0), "bias": True})
    return cells | {"case_name": name, "input_tensor_range": [case.get("ranges", (-1, 1))] * 3}


def sweep(folder, names, *flags):
    workbook = folder / "aclnnMatmulAllReduce.xlsx"
    write_workbook(workbook, {"Sheet1": list(map(cells_for, names))}, MatmulAllReduce)
    kernels = handwritten_kernels.__file__
    process = launch(folder, "--xlsx", workbook, "--kernels", kernels, "--world_size", 4, *flags)
    return process, records_in(folder)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("handwritten")
    return folder, *sweep(folder, NAMES)


@pytest.mark.parametrize(("function", "fault", "says", "case"), KERNELS, ids=NAMES)
def test_each_kernel_gets_its_verdict(swept, function, fault, says, case):
    record = swept[2][function.__name__]
    assert (record.status, record.fault) == (Status.FAIL if fault else Status.PASS, fault), record.message
    assert says in record.message
    assert record.method == ("sampled" if case.get("large") else "full")


def test_a_failure_shows_its_worst_elements_and_how_to_rerun_it(swept):
    _, process, records = swept
    record = records["has_one_wrong_element_in_a_large_case"]
    [element] = record.wrong_outputs[0].worst
    assert element.index == [301, 207]
    assert element.actual - element.expected == pytest.approx(3, abs=0.5)
    assert "".join(record.wrong_outputs[0].error_map).count("0") == 16 * 32 - 1
    assert f"--cases {record.case_number} --world_size 4" in record.repro
    assert f"rerun: {record.repro}" in process.stdout
    assert process.status == 1


def test_a_failure_keeps_its_tensors(swept):
    [file] = swept[0].glob("runs/latest/cases/*loses_a_rank-*/rank3.pt")
    on_data, on_probe = torch.load(file, weights_only=True)
    assert set(on_data["inputs"]) == {"x1", "x2", "bias"}
    assert on_probe["outputs"]["output"].shape == (40, on_data["inputs"]["x2"].shape[1])


def test_inputs_that_are_drawn_ahead_are_the_same(tmp_path):
    """A single rank has a core to spare."""
    name, kept = "is_a_little_too_large", []
    for folder, names in (("ahead", ["reduces_in_fp32", name]), ("alone", [name])):
        (tmp_path / folder).mkdir()
        sweep(tmp_path / folder, names, "--world_size", 1)
        [file] = (tmp_path / folder).glob("runs/latest/cases/*/rank0.pt")
        kept.append(torch.load(file, weights_only=True)[0]["inputs"]["x2"])
    assert torch.equal(*kept)


def test_stress_catches_a_race_that_passes_otherwise(tmp_path):
    _, records = sweep(tmp_path, ["reduces_in_fp32", RACE], "--stress", 70)
    assert records["reduces_in_fp32"].status is Status.PASS
    assert records[RACE].status is Status.FAIL
    assert records[RACE].message.startswith("under stress")


def test_a_named_standard_decides_and_a_disagreement_is_told(tmp_path):
    names = ["never_communicates", "loses_a_rank", "returns_a_strided_view"]
    _, records = sweep(tmp_path, names, "--standard", "ecosystem")
    missed, caught, correct = (records[name] for name in names)
    assert (missed.status, caught.status, correct.status) == (Status.PASS, Status.FAIL, Status.FAIL)
    assert "the default checks do not: missing-rank" in missed.message
    assert caught.fault == "missing-rank"
    assert "but the default checks pass it" in correct.message
