"""The seeded faults of operators that declare their pairs."""

from collections.abc import Callable
from itertools import chain, product

import torch
from torch import Tensor

from mc2_harness.op_interface.pairs import Pairs
from mc2_harness.tensors.specs import HostInputs
from mc2_harness.tools.selftest.conditions import lists_arrivals, pairs_of, sums_pairs
from mc2_harness.tools.selftest.injector import FaultInjector, Returned, Wrapper
from mc2_harness.verdict.calls import Call
from mc2_harness.verdict.diagnosis.weighted_sums import results_of, tokens_of
from mc2_harness.verdict.uploads import Upload


def _pairs(injector: FaultInjector) -> Pairs:
    pairs = pairs_of(injector)
    assert pairs is not None
    return pairs


def _sums_several(injector: FaultInjector) -> bool:
    return sums_pairs(injector) and injector.specs[_pairs(injector).ids].shape[1] > 1


def _results(injector: FaultInjector, upload: Upload) -> Tensor:
    return results_of(
        injector, Call(False, upload.host, {}, routing_round=upload.routing_round), injector.main
    )


def _swapped_experts(injector: FaultInjector, upload: Upload) -> Returned:
    """The ids stay distinct and in range, so this is safe on a card."""
    name = _pairs(injector).ids
    ids = upload.host[name]
    tokens = list(chain(*injector.group.share(ids.tolist())))
    # The lowest ids are not special. A token that chose both would only get its weights swapped.
    first, second = max(
        product(sorted({0, 1, 2} & set(chain(*tokens))) or [0], repeat=2),
        key=lambda both: sum((both[0] in token) != (both[1] in token) for token in tokens),
    )
    swapped = torch.where((ids == first) | (ids == second), first + second - ids, ids)
    return injector.real_on(upload.host | {name: swapped})


def _last_pair_times(factor: int) -> Callable[[FaultInjector, Upload], Returned]:
    def kernel(injector: FaultInjector, upload: Upload) -> Returned:
        name, counts = _pairs(injector).weights, _results(injector, upload).any(2)
        weights, tokens = upload.host[name].clone(), tokens_of(injector.outputs[injector.main])
        last = [(tokens[row], k) for row, k in product(*map(range, counts.shape)) if counts[row, k]][-1:]
        for place in last if injector.is_receiver else ():
            weights[place] *= factor
        return injector.real_on(upload.host | {name: weights})

    return kernel


def _rolled_weights(injector: FaultInjector, upload: Upload) -> Returned:
    name = _pairs(injector).weights
    rolled: HostInputs = {name: upload.host[name].roll(1, 1)}
    return injector.real_on(upload.host | rolled)


def _summed_in_16_bits(injector: FaultInjector, upload: Upload) -> Returned:
    """Rounds each product and each partial sum to the output's format."""
    truth, dtype = injector.truth(upload.host, with_noise=False)[injector.main], injector.format.stored
    terms = _results(injector, upload) * upload.host[_pairs(injector).weights][tokens_of(truth)][..., None]
    total = torch.zeros_like(terms[:, 0], dtype=dtype)
    for term in (*terms.unbind(1), truth.data.flatten(1) - terms.sum(1)):
        total += term.to(dtype)
    return injector.real(upload) | {injector.main: total.view(truth.shape).to(injector.device.torch_device)}


def _row_of_the_other_half(injector: FaultInjector, upload: Upload) -> Returned:
    """A window has two halves, so a row that is not written holds what the call before the last put there."""

    def edit(rows: Tensor) -> None:
        half, fresh = f"half {injector.calls % 2}", rows[0].clone()
        rows[0] = injector.kept.get(half, fresh)
        injector.kept[half] = fresh

    return injector.edited(upload, edit)


def _on_one_rank(edit: Callable[[Tensor], Tensor]) -> Callable[[FaultInjector, Upload], Returned]:
    return lambda injector, upload: injector.edited(
        upload, lambda rows: edit(rows) if injector.is_receiver else rows
    )


ROUTING_FAULTS = [
    Wrapper(
        "swaps two experts",
        "routing",
        _swapped_experts,
        lambda injector: lists_arrivals(injector) or _sums_several(injector),
    ),
    Wrapper("reads a row from the stale half of its buffer", "stale", _row_of_the_other_half, pairs_of),
    Wrapper(
        "loses its last row",
        "unwritten",
        _on_one_rank(lambda rows: torch.cat([rows[:-1], 0 * rows[:1]])),
        lists_arrivals,
    ),
    Wrapper(
        "loses its first pair",
        "routing",
        _on_one_rank(lambda rows: torch.cat([rows[1:], 0 * rows[:1]])),
        lists_arrivals,
    ),
    Wrapper(
        "delivers a pair twice",
        "routing",
        _on_one_rank(lambda rows: torch.cat([rows[:1], rows[:-1]])),
        lists_arrivals,
    ),
    Wrapper("loses the last row that returns", "routing", _last_pair_times(0), sums_pairs),
    Wrapper("counts a pair twice", "routing", _last_pair_times(2), sums_pairs),
    Wrapper("rolls each token's weights", "scale", _rolled_weights, _sums_several),
    Wrapper(
        "sums the pairs in 16 bits",
        "low-precision",
        _summed_in_16_bits,
        lambda injector: (
            _sums_several(injector)
            and not injector.traits.chains_products
            and injector.traits.headroom.carries_nan
        ),
    ),
]
