"""Holds the outputs of earlier cases, as a model holds its activations, and sees that they stay unchanged."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from mc2_harness.verdict.uploads import as_bytes

# A kernel that takes turns between so many buffers, or fewer, comes back to one that is still held.
_MOST_TENSORS = 24
_MOST_BYTES = 8 << 20
# So many bytes of each are compared. Another result in the same memory changes most of them.
_SAMPLED_BYTES = 512


class _Held(NamedTuple):
    label: str
    tensor: Tensor
    view: Tensor | None
    """Of its sampled bytes. A tensor that is not contiguous has no such view."""
    sample: bytes

    def sampled(self) -> Tensor:
        return _sampled(self.tensor) if self.view is None else self.view


class EarlierOutputs:
    def __init__(self) -> None:
        self._held: deque[_Held] = deque(maxlen=_MOST_TENSORS)

    def hold(self, case_name: str, calls: Iterable[Mapping[str, Tensor]]) -> None:
        for name, tensor in (output for outputs in calls for output in outputs.items()):
            if tensor.nbytes <= _MOST_BYTES:
                label, sampled = f"{name} of the earlier case {case_name}", _sampled(tensor)
                self._held.append(
                    _Held(label, tensor, sampled if tensor.is_contiguous() else None, _read(sampled))
                )
        while sum(each.tensor.nbytes for each in self._held) > _MOST_BYTES:
            self._held.popleft()

    def changed(self) -> list[str]:
        """Each change is told once."""
        labels = [each.label for each in self._held if _read(each.sampled()) != each.sample]
        if labels:
            self._held.clear()
        return labels


def _sampled(tensor: Tensor) -> Tensor:
    return as_bytes(tensor)[:: tensor.nbytes // _SAMPLED_BYTES | 1]


def _read(sampled: Tensor) -> bytes:
    return sampled.cpu().numpy().tobytes()
