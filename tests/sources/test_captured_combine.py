"""A model's combine is replayed on the rows that its experts made."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from mc2_harness.captures.capturing import _Recorder
from mc2_harness.captures.folder import Header, rank_folder
from mc2_harness.devices.kernels import Kernels, KernelSource
from mc2_harness.scenes.precision.ranks import check_precision
from mc2_harness.tools.replay.saved_cases import captured_cases
from mc2_harness.verdict.rank_case import RankCase
from op_class.moe.combine import Combine, CombineAddRmsNorm
from tests.operators.test_moe_distribute import operator_of
from tests.operators.thread_ranks import on_ranks
from tests.sources.test_capture import CONFIG, replayed

OUTLIER = 3000


def captured(folder, operator, spoil_ids=lambda ids: ids):
    """The experts of this model make one large value."""

    def step(case):
        def call(name, *args, **keywords):
            if name != operator.entry:
                return case.find_kernel(name)(*args, **keywords)
            args[0][0, 5] = OUTLIER
            named = ["ep" if isinstance(each, str) else each for each in args]
            named[1] = spoil_ids(named[1].clone())
            return recorder.call(name, lambda *_, **__: (0, 0, 0), named, keywords)

        rank_folder(folder, case.group.rank).mkdir(parents=True)
        recorder = _Recorder(rank_folder(folder, case.group.rank), 100)
        recorder.append(Header(rank=case.group.rank, world_size=2).model_dump_json())
        arguments = case.arguments(case.upload(case.random_inputs()))
        operator.fused(arguments, Kernels(lambda name: partial(call, name), None), case.group)

    on_ranks(operator, step)
    [given] = captured_cases(folder, pytest.fail)
    return given


def clipping_verdict(case, limit):
    def clipping(rows, *args, **keywords):
        return case.device.find_kernel(case.operator.entry)(rows.clamp(-limit, limit), *args, **keywords)

    kernels = KernelSource(case.device, {case.operator.entry: clipping})
    clipped = RankCase(case.operator, replace(case.rank, kernels=kernels))
    clipped.saved_inputs = case.saved_inputs
    result = check_precision(clipped, CONFIG, None)[0]
    return result.status, case.notes + [note for note in result.notes if "are defined" not in note]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "cells"),
    [
        (Combine, {"routing": "skewed", "batches": "masked_tokens", "shared": "local"}),
        (Combine, {"special": "all", "batches": "roomy"}),
        (CombineAddRmsNorm, {"shared": "one_rank", "norm_eps": 0.25}),
    ],
)
def test_a_combine_is_judged_on_the_captured_rows(tmp_path, op, cells):
    operator = operator_of(op, **cells)
    given = captured(tmp_path, operator)
    assert not given.not_run
    assert replayed(given, partial(clipping_verdict, limit=torch.inf))[0] == ("PASS", [])
    assert replayed(given, partial(clipping_verdict, limit=OUTLIER / 2))[0][0] == "FAIL"


@pytest.mark.parametrize(
    ("cells", "spoil_ids", "words"),
    [
        ({"comm_alg": "hierarchy"}, lambda ids: ids, "the token of each row"),
        ({}, lambda ids: ids.fill_(1), "one id twice"),
        ({}, lambda ids: ids.add_(4), "outside 0 to 5"),
    ],
)
def test_a_combine_that_cannot_be_made_again_says_why(tmp_path, cells, spoil_ids, words):
    assert words in captured(tmp_path, operator_of(Combine, **cells), spoil_ids).not_run[1]
