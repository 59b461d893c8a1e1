"""MoE dispatch and combine on the cpu device."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from mc2_harness.cases.case import Case
from mc2_harness.devices.kernels import KernelSource
from mc2_harness.engine.planned import parse, place
from mc2_harness.op_interface.placement import buffer_need, rounds_of
from mc2_harness.op_interface.points import cells_of, example_cells
from mc2_harness.verdict.calls import Method, call_for_verdict
from mc2_harness.verdict.judge import judge
from mc2_harness.verdict.rank_case import RankCase
from op_class.moe.combine import Combine, CombineAddRmsNorm, signs_of
from op_class.moe.dispatch import Dispatch
from op_class.moe.quantising import RARE_QUANTS
from tests.operators.moe_kernels import Kernels
from tests.operators.thread_ranks import on_ranks
from tests.tool import launch

SMALL = {"bs": 9, "h": 128, "local_experts": 3, "k": 3}
X = torch.arange(1, 13).view(2, 3, 2).half()
IDS = torch.tensor([[[2, 0], [1, 0], [3, 2]], [[0, 3], [2, 1], [0, 1]]], dtype=torch.int32)
WEIGHTS = torch.tensor([[[0.5, 0.25], [1, 0.5], [0.25, 0.75]], [[0.5, 0.5], [0.25, 1], [0.75, 0.25]]])
EXPAND_X = [
    [[1, 2], [3, 4], [7, 8], [11, 12], [3, 4], [9, 10], [11, 12]],
    [[1, 2], [5, 6], [9, 10], [5, 6], [7, 8]],
]
Y = [[[1.75, 3.5], [7.5, 10], [16.25, 19.5]], [[17.5, 20], [24.75, 27.5], [13.75, 15]]]


def planned(op, ranks=2, checks_cells=True, **cells):
    return place(parse(op, Case.of(cells_of(op, SMALL) | cells)), ranks, checks_cells=checks_cells)


def operator_of(op, ranks=2, **cells):
    case = planned(op, ranks, **cells)
    assert not case.early_result, case.early_result.message
    return case.operator


def verdict(operator, replacements=lambda case: {}):
    def work(case):
        case = RankCase(operator, replace(case.rank, kernels=KernelSource(case.device, replacements(case))))
        return judge(case, call_for_verdict(case, Method.FULL))

    return on_ranks(operator, work)[0]


def independent(fault=None):
    def replacements(_):
        kernels = Kernels(fault)
        return {name: getattr(kernels, name) for name in (Dispatch.entry, Combine.entry)}

    return replacements


@pytest.fixture
def example(tmp_path):
    np.save(tmp_path / "ids.npy", IDS.numpy())
    return {
        "bs": 3,
        "h": 2,
        "k": 2,
        "local_experts": 2,
        "dtype": "fp16",
        "routing_file": str(tmp_path / "ids.npy"),
    }


def test_the_kernels_give_the_worked_example(example):
    def work(case):
        rank, kernels = case.group.rank, case.eager_kernels
        group = case.group.hcom, 2, rank, 4
        dispatch = kernels.npu_moe_distribute_dispatch_v2
        rows, _, assist, counts, ends, _, _ = dispatch(X[rank], IDS[rank], *group)
        codes, scales, _, running, *_ = dispatch(
            X[rank], IDS[rank], *group, quant_mode=2, expert_token_nums_type=0
        )
        count, results = int(counts.sum()), rows.clone()
        results[:count] *= (torch.arange(2) + 2 * rank + 1).repeat_interleave(counts)[:, None]
        y = kernels.npu_moe_distribute_combine_v2(results, IDS[rank], assist, ends, WEIGHTS[rank], *group)
        assert len(rows) == 12
        found = (
            rows[:count],
            counts,
            running,
            ends,
            assist[: 3 * count].view(-1, 3),
            y,
            codes[:2],
            scales[:2] * 127,
        )
        return [each.tolist() for each in found]

    rows, counts, running, ends, assist, y, codes, scales = map(
        list, zip(*on_ranks(operator_of(Dispatch, **example), work), strict=True)
    )
    assert (rows, y) == (EXPAND_X, Y)
    assert (counts, running, ends) == ([[4, 3], [3, 2]], [[4, 7], [3, 5]], [[2, 4, 5, 7], [2, 3, 4, 5]])
    assert assist[0] == [[0, 0, 1], [0, 1, 1], [1, 0, 0], [1, 2, 0], [0, 1, 0], [1, 1, 1], [1, 2, 1]]
    assert assist[1] == [[0, 0, 0], [0, 2, 1], [1, 1, 0], [0, 2, 0], [1, 0, 1]]
    assert (codes[0], scales[0]) == ([[64, 127], [95, 127]], pytest.approx([2, 4]))


def test_the_goldens_give_the_worked_example(example):
    def truth(case, **inputs):
        return case.truth(case.random_inputs() | {"x": X[case.group.rank], **inputs}, with_noise=False)

    def combined(case, column):
        """The weights turn each expert's sign into its factor, which is e + 1."""
        ids = IDS[case.group.rank]
        factors = (ids + 1) * torch.from_numpy(signs_of(ids.numpy())[..., column])
        return truth(case, expert_scales=WEIGHTS[case.group.rank] * factors)["y"].data[:, column]

    dispatched = on_ranks(operator_of(Dispatch, **example), truth)
    assert [each["expand_x"].data.tolist() for each in dispatched] == EXPAND_X
    assert [each["expand_x"].part.capacity for each in dispatched] == [12, 12]
    assert [each["expert_token_nums"].data.tolist() for each in dispatched] == [[4, 3], [3, 2]]
    columns = on_ranks(operator_of(Combine, **example), lambda case: [combined(case, 0), combined(case, 1)])
    assert [torch.stack(each, 1).tolist() for each in columns] == Y


def test_no_two_experts_have_the_same_function():
    assert len(np.unique(signs_of(np.arange(4096)), axis=0)) == 4096


def test_ids_masks_and_weights_change_in_each_round():
    rounds = [
        {spec.name: spec.values for spec in each.inputs(1)}
        for each in rounds_of(operator_of(Combine, batches="masked_pairs"))
    ]
    for name in ("expert_ids", "x_active_mask", "expert_scales"):
        assert len({tuple(each[name]) for each in rounds}) == 3


@pytest.mark.parametrize(
    ("op", "cells"),
    [
        (Dispatch, {}),
        (Dispatch, {"routing": "idle_rank", "quant": "int8"}),
        (Dispatch, {"comm_alg": "hierarchy", "quant": "int8"}),
        (Combine, {"routing": "full_buffer"}),
        (Combine, {"quant_mode": 2, "data": "edges", "dtype": "fp16"}),
        (Combine, {"comm_alg": "hierarchy", "quant_mode": 2}),
    ],
)
def test_kernels_with_their_own_layout_and_nan_in_the_padding_pass(op, cells):
    result = verdict(operator_of(op, **cells), independent())
    assert result.status == "PASS", result.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "fault", "cells", "name", "words"),
    [
        (Dispatch, "swapped_experts", {}, "routing", "went to expert 0, which it did not choose"),
        (Dispatch, "swapped_experts", {"comm_alg": "hierarchy"}, "routing", "which it did not choose"),
        (Dispatch, "reversed", {}, "routing", "the rows of expert 0 are out of order"),
        (Dispatch, "lost_last_row", {}, "non-finite", "of rank 1, on its way to expert 2"),
        (Dispatch, "stale_dispatch", {}, "stale", "from 2 calls ago"),
        (Dispatch, "first_ids", {}, "stale", "expand_x follows the ids or counts of an earlier call"),
        (Dispatch, "first_counts", {}, "stale", "expert_token_nums follows the ids or counts"),
        (Dispatch, "running_counts", {}, "routing", "expert_token_nums holds a running sum"),
        (Dispatch, "one_more", {}, "isolated", "for local expert 2 of rank 0, expected"),
        (Dispatch, "rolled_scales", {"quant": "int8"}, "scale", "with another row's dynamic_scales"),
        (Dispatch, "truncated", {"quant": "int8"}, None, "expand_x"),
        (Dispatch, "rolled_weights", {"expand_scales": 1}, None, "expand_scales"),
        (Dispatch, "rolled_weights", {"comm_alg": "hierarchy"}, None, ""),
        (Combine, "swapped_experts", {}, "routing", "the result of another expert"),
        (Combine, "lost_last_row", {}, "routing", "a pair is lost: the result of expert"),
        (Combine, "doubled_pair", {}, "routing", "for token 8 of rank 0 is counted twice"),
        (Combine, "rolled_weights", {}, "scale", "has the weight of expert"),
        (Combine, "sum_in_16_bits", {}, "low-precision", "in 16 bits"),
        (Combine, "stale_combine", {}, "stale", "token 0 of rank 0 got a result from 2 calls ago"),
        (Combine, "stale_dispatch", {}, "stale", "2 calls ago"),
        (Combine, "sum_in_16_bits", {"quant_mode": 2}, "low-precision", "in 16 bits"),
        (Combine, "weights_in_16_bits", {"quant_mode": 2}, "low-precision", "in 16 bits"),
        (Combine, "rolled_scales", {"quant_mode": 2}, None, ""),
        (Combine, "truncated_sum", {}, "low-precision", "as if it truncated"),
        (Combine, "small_weights_skipped", {}, "routing", "a pair is lost"),
        (Combine, "normalised_weights", {}, "scale", "has the weight"),
        (Combine, "first_weights", {}, "stale", "y follows the expert_scales of an earlier call"),
        (Combine, "first_ids", {}, "stale", "is right under the routing of the first call"),
        (Combine, "reads_padding", {}, "non-finite", "which chose the experts"),
    ],
)
def test_a_faulty_kernel_fails_in_the_words_of_moe(op, fault, cells, name, words):
    result = verdict(operator_of(op, **cells), independent(fault))
    assert (result.status, result.fault) == ("FAIL", name or result.fault), result.message
    assert words in result.message


@pytest.mark.parametrize("quant", RARE_QUANTS)
def test_the_forms_that_no_generated_case_has_pass(quant):
    result = verdict(operator_of(Dispatch, quant=quant, h=200, routing="idle_rank"))
    assert result.status == "PASS", result.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quant", "output"), [("e4m3", 0), ("static_hif8", 0), ("mx_e2m1", 0), ("mx_e5m2", 1)]
)
def test_one_wrong_code_fails(quant, output):
    def replacements(case):
        def kernel(*arguments, **keywords):
            outputs = case.device.find_kernel(Dispatch.entry)(*arguments, **keywords)
            outputs[output].view(torch.uint8)[0, 1] ^= 1
            return outputs

        return {Dispatch.entry: kernel}

    assert verdict(operator_of(Dispatch, quant=quant), replacements).status == "FAIL"


@pytest.mark.slow
@pytest.mark.parametrize("op", [Dispatch, Combine, CombineAddRmsNorm])
def test_two_shared_experts_may_have_two_ranks_each(op):
    result = verdict(operator_of(op, 5, shared_expert_num=2, shared_expert_rank_num=4, batches="roomy"))
    assert result.status == "PASS", result.message


def test_a_wrong_row_behind_a_masked_token_keeps_its_number():
    operator = operator_of(Combine, batches="masked_pairs", bs=24)

    def replacements(case):
        def kernel(*arguments, **keywords):
            y = case.device.find_kernel(Combine.entry)(*arguments, **keywords)
            y[-6:] = torch.nan
            return y

        return {Combine.entry: kernel}

    named = re.search(r"in rows? (\d+).* is token (\d+) of", verdict(operator, replacements).message)
    assert int(named[1]) == int(named[2]) >= 18


def test_the_cpu_combine_refuses_another_dispatch():
    def replacements(case):
        def kernel(*arguments):
            outputs = case.device.find_kernel(Dispatch.entry)(*arguments)
            outputs[2].fill_(-1)
            return outputs

        return {Dispatch.entry: kernel}

    with pytest.raises(RuntimeError, match="--kernels must give both kernels"):
        verdict(operator_of(Combine), replacements)


@pytest.mark.parametrize("checks_cells", [True, False], ids=["npu", "dfx"])
@pytest.mark.parametrize(
    ("ids", "cells", "words"),
    [
        ([[1, 2, 1]], {}, "an id twice"),
        ([[1, 2, 6]], {}, "outside 0 to 5"),
        (None, {"k": 7}, "7 different ids"),
    ],
)
def test_ids_that_could_corrupt_a_card_never_reach_one(tmp_path, checks_cells, ids, cells, words):
    if ids:
        np.save(tmp_path / "ids.npy", ids)
        cells = {"routing_file": str(tmp_path / "ids.npy")}
    for op in (Dispatch, Combine, CombineAddRmsNorm):
        result = planned(op, 2, checks_cells, **cells).early_result
        assert result.status == "ERROR" and words in result.message


def test_a_mask_of_tokens_has_no_hole():
    for routed in rounds_of(operator_of(Dispatch, 8, batches="masked_tokens", routing="masked_rank")):
        masks = [routed.choices(rank)[1].tolist() for rank in range(8)]
        assert all(mask == sorted(mask, reverse=True) for mask in masks)
        assert sum(not any(mask) for mask in masks) == 1


@pytest.mark.parametrize(("model", "megabytes"), [("dsv3", 420), ("qwen235b", 73), ("kimi_k2", 2136)])
def test_the_buffers_of_real_models(model, megabytes):
    [example] = [each for each in Dispatch.models if each.label == f"{model}_decode_ep32"]
    assert buffer_need(parse(Dispatch, Case.of(example_cells(Dispatch, example))).operator, "910C") == (
        megabytes,
        "910C",
    )


@pytest.mark.slow
def test_a_combine_that_fails_without_its_own_dispatch_is_told_so(tmp_path):
    source = f"def {Combine.entry}(rows, ids, *others):\n    return rows[: len(ids)].clone()\n"
    (tmp_path / "combine.py").write_text(source)
    flags = "--set", "bs=4", "--world_size", 2, "--kernels", "combine.py"
    [record] = launch(tmp_path, "--op", Combine.name, *flags).run.records
    assert record.status == "FAIL"
    assert f"has no {Dispatch.entry}, so the device's own kernel ran" in record.notes[-1]


@pytest.mark.slow
def test_timing_gives_dispatch_and_combine_apart_and_together(tmp_path):
    flags = "--scene", "one_hccl", "--time-budget", 0.01, "--world_size", 2
    process = launch(tmp_path, "--op", Combine.name, "--set", "bs=4", *flags)
    [timing] = [record.timing for record in process.run.records]
    assert list(timing.kernels_us) == [Dispatch.entry, Combine.entry]
    assert 0 < max(timing.kernels_us.values()) < timing.kernels_together_us < timing.fused.median_us
    assert f"{Combine.entry} {timing.kernels_us[Combine.entry]:,.1f} us, together" in process.stdout
