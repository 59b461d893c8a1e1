"""mc2_harness.capture and `replay`."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import mc2_harness as mc2
from mc2_harness.captures.capturing import _Recorder
from mc2_harness.captures.folder import CALLS, Header, rank_folder, read_capture, read_tensor
from mc2_harness.captures.replayed import rerouted, use_saved_inputs
from mc2_harness.cases.workbook import read_rows
from mc2_harness.devices.cpu import Cpu
from mc2_harness.devices.kernels import Kernels
from mc2_harness.engine.config import RunConfig
from mc2_harness.engine.planned import parse, place
from mc2_harness.errors import InputError
from mc2_harness.op_interface.call_readers import reader_of_entry
from mc2_harness.op_interface.loading import load_operators
from mc2_harness.op_interface.placement import layout_of
from mc2_harness.op_interface.tracing import traits_of
from mc2_harness.scenes.precision.ranks import check_precision
from mc2_harness.scenes.table import SCENES
from mc2_harness.tools.replay.saved_cases import captured_cases
from mc2_harness.verdict.uploads import same_bytes
from tests.operators.thread_ranks import on_ranks
from tests.sweeps.books import book, case
from tests.tool import ROOT, launch, statuses

OPERATORS = load_operators()
CONFIG = RunConfig(SCENES["npu"], requested_device="cpu")
FORMAT_1 = Path(__file__).with_name("capture_format_1")
EXAMPLE = ROOT / "examples/tensor_parallel"
X, WEIGHT = torch.ones(4, 256).half(), torch.ones(512, 256).half()


def npu_mm_reduce_scatter_base(x1, x2, hcom, world_size, **keywords):
    return (x1.float() @ x2.float()).to(x1.dtype)


def planned(given):
    return place(parse(OPERATORS[given.op], given), 4 if "BatchMatMul" in given.op else 2)


def replayed(given, work):
    def with_saved_inputs(rank_case):
        use_saved_inputs(rank_case, given.saved)
        return work(rank_case)

    return on_ranks(rerouted(planned(given).operator, given.saved), with_saved_inputs)


class Recorded(Exception):
    pass


def record(folder, rank_case):
    """Saves the case's own call as a model's, and returns its inputs."""

    def stop(*args, **keywords):
        raise Recorded

    def kernel(name, *args, **keywords):
        recorder.call(name, stop, args, keywords)

    rank, size, inputs = rank_case.group.rank, rank_case.group.size, rank_case.random_inputs()
    rank_folder(folder, rank).mkdir(parents=True)
    recorder = _Recorder(rank_folder(folder, rank), 100)
    recorder.append(Header(rank=rank, world_size=size).model_dump_json())
    group, layout = SimpleNamespace(hcom="world", rank=rank, size=size), layout_of(rank_case.operator)
    for kind, groups in (("ep", layout.ep), ("tp", layout.tp)):
        members = next((each for each in groups if rank in each), None)
        setattr(
            group, kind, SimpleNamespace(hcom=f"{kind}{members}", size=len(members)) if members else group
        )
    arguments = rank_case.arguments(rank_case.upload(inputs))
    with pytest.raises(Recorded):
        rank_case.operator.fused(arguments, Kernels(lambda name: partial(kernel, name), None), group)
    return inputs


def small_cases(op):
    """The shipped rows that bring a new value of some option."""
    seen = set()
    for path in sorted(ROOT.glob(f"*excel/{op}.xlsx")):
        for each in map(planned, read_rows(path, None)):
            if (
                each.early_result
                or each.world_size > 4
                or traits_of(each.operator).workload.input_bytes > 1 << 20
            ):
                continue
            values = {
                (name, value)
                for name, value in each.operator.point().items()
                if name in OPERATORS[op].options
            }
            if values - seen:
                seen |= values
                yield each.operator


@pytest.mark.slow
@pytest.mark.parametrize(
    "op", [name for name, op in OPERATORS.items() if reader_of_entry(op.entry) and "Combine" not in name]
)
def test_a_captured_call_becomes_a_case_with_the_same_inputs(tmp_path, op):
    for number, operator in enumerate(small_cases(op)):
        originals = on_ranks(operator, partial(record, tmp_path / str(number)))
        [given] = captured_cases(tmp_path / str(number), pytest.fail)
        assert not given.not_run, (operator.case_name, given.not_run)
        found = replayed(given, lambda each: (each.random_inputs(), each.notes))
        for original, (inputs, notes) in zip(originals, found, strict=True):
            assert not notes, (operator.case_name, notes)
            assert inputs.keys() == original.keys(), operator.case_name
            for name in inputs.keys() - {"expert_scales"}:  # A dispatch has weights of its own.
                assert same_bytes(inputs[name], original[name]), (operator.case_name, name)
        if number < 2:
            results = replayed(given, lambda each: check_precision(each, CONFIG, None)[0])
            assert results[0].status == "PASS", (operator.case_name, results[0].message)
    assert number > 0


def test_it_sees_functions_and_operators_and_restores_them(tmp_path):
    operator, function = Cpu().find_kernel("npu_all_gather_base_mm"), npu_mm_reduce_scatter_base
    with pytest.raises(RuntimeError), mc2.capture(tmp_path):
        assert npu_mm_reduce_scatter_base(X, WEIGHT.t(), "tp", 1).shape == (4, 512)
        operator(X, WEIGHT.t(), "unknown", 1, gather_output=False)
    assert npu_mm_reduce_scatter_base is function
    [[first, second]] = read_capture(tmp_path)
    assert (first.kernel, first.group, second.settings["gather_output"]) == (function.__name__, "tp", False)
    assert second.tensors["x2"].transposed and torch.equal(
        read_tensor(tmp_path / "rank0", second.tensors["x2"]), WEIGHT.t()
    )
    assert len(list(tmp_path.glob("rank0/*.safetensors"))) == 2
    with pytest.raises(FileExistsError), mc2.capture(tmp_path):
        pass


def test_the_budget_holds_and_what_it_leaves_out_is_named(tmp_path):
    with pytest.warns(UserWarning, match="did not save 1 of 3 calls"), mc2.capture(tmp_path, budget_mb=0.3):
        for weight in (WEIGHT, 2 * WEIGHT, WEIGHT):
            npu_mm_reduce_scatter_base(X, weight.t(), "tp", 1)
    assert sum(path.stat().st_size for path in tmp_path.glob("rank0/*")) < 0.3 * 2**20
    warnings = []
    results = [planned(each).early_result for each in captured_cases(tmp_path, warnings.append)]
    assert [each and each.status for each in results] == [None, "SKIP", None]
    assert "1 of 3 calls were not saved" in warnings[0]
    with pytest.warns(UserWarning, match="saw no MC2 call"), mc2.capture(tmp_path / "empty"):
        pass
    with pytest.raises(InputError, match="holds no saved call"):
        captured_cases(tmp_path / "empty", pytest.fail)


@pytest.mark.parametrize(
    ("size", "keywords", "message"),
    [
        (1, {"bias": X[0]}, "it has bias"),
        (1, {"newer": X}, "without newer"),
        (4, {}, "it is for 4 ranks"),
        (1, {"reduce_op": "max"}, "only 'sum'"),
    ],
)
def test_a_call_that_would_not_be_the_same_is_an_error(tmp_path, size, keywords, message):
    with mc2.capture(tmp_path):
        npu_mm_reduce_scatter_base(X, WEIGHT.t(), "tp", size, **keywords)
    [given] = captured_cases(tmp_path, pytest.fail)
    assert message in planned(given).early_result.message


def test_a_slice_reaches_the_kernel_with_its_strides(tmp_path):
    wide = torch.randn(4, 512).half()
    with mc2.capture(tmp_path):
        for x in (wide[:, :256], wide[:1, :256].expand(4, 256)):
            npu_mm_reduce_scatter_base(x, WEIGHT.t(), "tp", 1)

    def passed(rank_case):
        rank_case.eager_kernels = Kernels(lambda _: lambda x1, *others: x1, None)
        return rank_case.fused(rank_case.upload(rank_case.random_inputs()))["output"], rank_case.notes

    [(sliced, notes)], [(_, of_expanded)] = (
        replayed(each, passed) for each in captured_cases(tmp_path, pytest.fail)
    )
    assert (sliced.stride(), notes) == ((512, 1), []) and torch.equal(sliced, wide[:, :256])
    assert "another layout in memory" in of_expanded[0]


def test_ranks_that_share_no_communicator_are_not_replayed_alone(tmp_path):
    calls = shutil.copytree(FORMAT_1, tmp_path / "copy") / "rank1" / CALLS
    calls.write_text(calls.read_text().replace('"tp"', '"other"'))
    assert [each.not_run[0] for each in captured_cases(tmp_path / "copy", pytest.fail)] == ["ERROR"] * 2


def test_the_first_format_still_replays():
    [given] = captured_cases(FORMAT_1, pytest.fail)
    found = replayed(given, lambda each: (each.random_inputs()["x1"], check_precision(each, CONFIG, None)[0]))
    assert [(x1[0].tolist(), result.status) for x1, result in found] == [
        ([0, 1, 2], "PASS"),
        ([10, 11, 12], "PASS"),
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: shutil.rmtree(folder), "lacks rank 1 of 2"),
        (lambda folder: (folder / CALLS).write_text('{"format_version": 2}'), "upgrade it"),
        (lambda folder: (folder / CALLS).write_bytes((folder / CALLS).read_bytes()[:-9]), "is damaged"),
        (lambda folder: shutil.copy(*sorted(folder.glob("*.safetensors"))), "has changed since"),
        (lambda folder: [torch.save(print, each) for each in folder.glob("*.safetensors")], "cannot read"),
    ],
)
def test_a_damaged_capture_is_refused(tmp_path, damage, message):
    damage(shutil.copytree(FORMAT_1, tmp_path / "copy") / "rank1")
    with pytest.raises(InputError, match=message):
        replayed(captured_cases(tmp_path / "copy", pytest.fail)[0], lambda _: None)


@pytest.mark.slow
def test_the_example_fails_on_its_own_tensors_and_passes_on_uniform_data(tmp_path):
    command = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc_per_node=2",
        "--",
        EXAMPLE / "model.py",
        "step",
    ]
    subprocess.run([sys.executable, *command], cwd=tmp_path, check=True)
    flags = "--device", "cpu", "--kernels", EXAMPLE / "kernels.py"
    replay = launch(tmp_path, "replay", "step", *flags)
    assert (replay.status, list(statuses(replay.records).values())) == (1, ["PASS", "PASS", "PASS", "FAIL"])
    assert "right unless x1 holds values as large as" in replay.run.records[3].message
    same_shapes = (
        "--op",
        "aclnnMatmulReduceScatter",
        "--set",
        "m=16",
        "k=512",
        "n=256",
        "dtype=bf16",
        "transposed=1",
    )
    assert launch(tmp_path, *same_shapes, "--world_size", 2, *flags).status == 0


@pytest.mark.slow
def test_a_failures_kept_inputs_fail_again(tmp_path):
    flags = "--device", "cpu", "--kernels", Path(__file__).with_name("kernels.py")
    path = book(tmp_path, [case("good"), case("bad", m=13)])
    failed = launch(tmp_path, "--xlsx", path, "--world_size", 2, "--data", "normal", *flags).records["bad"]
    path.unlink()
    again = launch(tmp_path, "replay", "runs/latest", *flags)
    assert (again.status, again.stderr, again.records["bad"].wrong_outputs) == (1, "", failed.wrong_outputs)
    fixed = launch(tmp_path, "replay", failed.notes[0].partition("kept in ")[2], "--device", "cpu")
    assert fixed.status == 0 and "--kernels kernels.py, and this replay has" in fixed.stderr
