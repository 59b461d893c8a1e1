"""A case whose kernel is wrapped, and what a wrapper may know and do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from mc2_harness.golden.applying import within
from mc2_harness.golden.values import Outputs, Value
from mc2_harness.op_interface.operator import Operator
from mc2_harness.results.record import Fault
from mc2_harness.tensors.alterations import ROWS, zeroed
from mc2_harness.tensors.specs import HostInputs, Role, TensorSpec
from mc2_harness.verdict.calls import Call
from mc2_harness.verdict.rank_case import Rank, RankCase
from mc2_harness.verdict.uploads import Upload, same_bytes

Returned = dict[str, Tensor]


@dataclass(frozen=True)
class Wrapper:
    description: str
    fault: Fault | None
    """None for a correct variant."""
    kernel: Callable[["FaultInjector", Upload], Returned]
    applies: Callable[["FaultInjector"], object]
    """Whether a kernel of this case can have it. The same on every rank."""


class FaultInjector(RankCase):
    def __init__(self, operator: Operator, rank: Rank, wrapper: Wrapper) -> None:
        super().__init__(operator, rank)
        self._wrapper = wrapper
        self._called: list[int] = []
        self.kept: dict[str, Tensor] = {}
        """What a wrapper carries from call to call."""
        routed = map(self.in_round, range(self.rounds))
        self._outputs = [each.truth(each.probe_inputs(), with_noise=False) for each in routed]
        truth = self.outputs
        # Most faults need a computed matrix of floats.
        self.main, main = max(
            truth.items(),
            key=lambda each: (
                not each[1].is_copy,
                len(each[1].shape) > 1 and each[1].shape[-1] > 1,
                each[1].format.is_float,
            ),
        )
        self.is_lossy, self.is_computed, self.format = main.lossy, not main.is_copy, main.format
        sent = sum(prod(spec.shape) for spec in self.with_role(*ROWS))
        digest = float(main.data.double().square().sum())
        self.shapes, sizes, digests = zip(*self.group.share([main.shape, sent, digest]), strict=True)
        self.is_replicated = len(set(digests)) == 1
        self.rows = max(prod(shape[:-1]) for shape in self.shapes)
        self.columns = main.shape[-1]
        # Where one rank is at fault, it is the last of those with the most at stake.
        ranks = range(self.group.size)[::-1]
        self.is_sender = self.group.rank == max(
            ranks, key=lambda rank: (self._is_asked(rank), sizes[rank] * (prod(self.shapes[rank]) > 0))
        )
        self.is_receiver = self.group.rank == max(ranks, key=lambda rank: prod(self.shapes[rank]))

    @property
    def outputs(self) -> Outputs:
        """The truth of a probe, in this round."""
        return self._outputs[self.operator.routing_round]

    @property
    def calls(self) -> int:
        return len(self._called)

    def _is_asked(self, rank: int) -> bool:
        """The indices may select no row of this rank. Then a change to its rows is no fault."""
        if not self.with_role(Role.INDEX):
            return True
        its_rows_alone = zeroed(self.specs, self.probe_inputs(), () if rank == self.group.rank else ROWS)
        output = self.truth(its_rows_alone, with_noise=False)[self.main]
        return self.group.anyone(bool(output.data.double().any()))

    def fused(self, upload: Upload) -> Returned:
        self._called.append(upload.routing_round)
        return self._wrapper.kernel(self, upload)

    def real(self, upload: Upload) -> Returned:
        """Without the rows that are not defined, where nothing would be a fault."""
        outputs = super().compared_outputs(super().fused(upload), self.outputs)[0]
        return {
            name: tensor[part.rows.to(tensor.device)] if (part := self.outputs[name].part) else tensor
            for name, tensor in outputs.items()
        }

    def compared_outputs(self, returned: object, like: Outputs) -> tuple[dict[str, Tensor], list[str]]:
        return super().compared_outputs(
            returned, {name: replace(value, part=None) for name, value in like.items()}
        )

    def defined_rows(self, output: Tensor, like: Value) -> Tensor:
        return output

    def first(self, name: str, tensor: Tensor) -> Tensor:
        """Memory that began as the first main output of this name, in the shape of this one."""
        if name not in self.kept:
            self.kept[name] = tensor.new_zeros(max(prod(each[self.main].shape) for each in self._outputs))
            self.kept[name][: tensor.numel()] = tensor.flatten()
        return self.kept[name][: tensor.numel()].view(tensor.shape)

    def real_on(self, inputs: HostInputs) -> Returned:
        return self.real(self.upload(inputs))

    def edited(self, upload: Upload, edit: Callable[[Tensor], Tensor | None], name: str = "") -> Returned:
        """The real outputs, with the main or the named one edited on the host as a matrix."""
        outputs, name = self.real(upload), name or self.main
        real = outputs[name]
        if not real.numel():
            return outputs
        is_wide_float = real.is_floating_point() and real.element_size() > 1
        matrix = real.to("cpu", real.dtype if is_wide_float else torch.float64, copy=True).reshape(
            -1, real.shape[-1]
        )
        replacement = edit(matrix)
        edited = within(matrix if replacement is None else replacement, self.outputs[name].format)
        return outputs | {name: edited.reshape(real.shape).to(real.dtype).to(self.device.torch_device)}

    def changes_nothing(self, calls: Sequence[Call]) -> bool:
        """Whether the wrapped kernel gave just what the real one gives, as when it moves a shared input."""
        reals = [self.in_round(call.routing_round).real_on(call.inputs) for call in calls]
        pairs = (
            (real[name].cpu(), output)
            for call, real in zip(calls, reals, strict=True)
            for name, output in call.outputs.items()
        )
        return not self.group.anyone(not all(same_bytes(*pair) for pair in pairs))

    def with_role(self, *roles: Role) -> list[TensorSpec]:
        return [spec for spec in self.specs.values() if spec.role in roles]
