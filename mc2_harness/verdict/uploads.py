"""A call's inputs on the device, between guard bytes, and the check that the call left them alone."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
import xxhash
from torch import Tensor

from mc2_harness.devices.device import Device
from mc2_harness.golden.values import Inputs, Value
from mc2_harness.tensors.specs import HostInputs, TensorSpec

# Keeps the alignment that the NPU's allocator gives.
_GUARD_LENGTH = 512
FINITE_GUARD = 0x7A
_COMPARED_AT_ONCE = 1 << 18


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.contiguous().view(-1)
    # A tensor of fewer than two elements counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def same_bytes(first: Tensor, second: Tensor) -> bool:
    ours, theirs = (as_bytes(tensor).numpy() for tensor in (first, second))
    pieces = (slice(start, start + _COMPARED_AT_ONCE) for start in range(0, len(ours), _COMPARED_AT_ONCE))
    return len(ours) == len(theirs) and all(np.array_equal(ours[each], theirs[each]) for each in pieces)


def _digest(memory: Tensor) -> int:
    """Of bytes on the host."""
    return xxhash.xxh3_128_intdigest(memory.numpy().data)


def with_gaps(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A copy with these strides. Guard bytes lie between its elements."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
    memory = torch.full(
        (span * tensor.element_size(),), FINITE_GUARD, dtype=torch.uint8, device=tensor.device
    )
    return memory.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)


class Upload:
    def __init__(
        self,
        specs: Mapping[str, TensorSpec],
        host: HostInputs,
        device: Device,
        guard: int | None = FINITE_GUARD,
        with_offset: bool = True,
        routing_round: int = 0,
    ) -> None:
        """`guard` is the byte that lies after each tensor and, `with_offset`, before it."""
        self.guard = guard
        self._with_offset = with_offset
        self.routing_round = routing_round
        self._host: HostInputs | Callable[[], HostInputs] = host
        self.tensors: dict[str, Tensor] = {}
        self._specs = specs
        self._guard = torch.full((0 if guard is None else _GUARD_LENGTH,), guard or 0, dtype=torch.uint8)
        self._buffers: dict[str, Tensor] = {}
        self._copies: dict[str, Tensor] = {}
        self._digests: dict[str, int] = {}
        for name, spec in specs.items():
            stored = spec.store(host[name])
            buffer = torch.cat([self._front(name), as_bytes(stored), self._guard])
            self._digests[name] = _digest(self._parts(name, buffer)[1])
            self._buffers[name] = buffer = buffer if spec.on_host else buffer.to(device.torch_device)
            self.tensors[name] = spec.view(self._parts(name, buffer)[1].view(stored.dtype).view(stored.shape))

    @property
    def host(self) -> HostInputs:
        if callable(self._host):
            is_damaged = any(self.damage())
            self._host = self._host() if is_damaged else {name: self._read_back(name) for name in self._specs}
        return self._host

    def forget_host(self, draw_again: Callable[[], HostInputs]) -> None:
        """Frees the host's copy until it is asked for. It is drawn again only if the device's is damaged."""
        self._host = draw_again

    def _read_back(self, name: str) -> Tensor:
        spec, inside = self._specs[name], self._parts(name, self._buffers[name].to("cpu", copy=True))[1]
        stored = spec.view(self.tensors[name])  # a second transposition undoes the first
        return spec.load(inside.view(stored.dtype).view(stored.shape))

    def trade_places(self, other: "Upload") -> None:
        """Each moves into the other's tensors, as when a framework refills its tensors in place."""
        for name, ours in self._buffers.items():
            theirs, spare = other._buffers[name], ours.clone()
            # Through `data`, as optimisers and weight loaders do: the tensors' versions stay the same.
            ours.data.copy_(theirs)
            theirs.data.copy_(spare)
        self._buffers, other._buffers = other._buffers, self._buffers
        self.tensors, other.tensors = other.tensors, self.tensors

    def for_a_call(self) -> dict[str, Tensor]:
        """With a new copy of each input that the kernel overwrites. Timed calls have no guards or copies."""
        tensors = dict(self.tensors)
        for name, spec in self._specs.items():
            if spec.in_place and self.guard is not None:
                own, self._copies[name] = tensors[name], self._buffers[name].clone()
                layout = own.shape, own.stride(), own.storage_offset()
                tensors[name] = self._copies[name].view(own.dtype).as_strided(*layout)
        return tensors

    def is_overwritten(self, tensor: Tensor) -> bool:
        """Whether it is one of the latest call's copies."""
        return any(each.data_ptr() == tensor.untyped_storage().data_ptr() for each in self._copies.values())

    def holds(self, tensor: Tensor) -> bool:
        address = tensor.untyped_storage().data_ptr()
        return any(buffer.data_ptr() == address for buffer in self._buffers.values())

    def release(self) -> None:
        """Frees the device's copy."""
        self.tensors, self._buffers, self._copies = {}, {}, {}

    def values(self) -> Inputs[Value]:
        return as_values(self._specs, self.tensors)

    def damage(self) -> Iterator[str]:
        """What has changed since the upload."""
        for name, on_device in self._buffers.items():
            front, inside, back = self._parts(name, on_device.cpu())
            if name in self._copies:
                front, _, back = self._parts(name, self._copies[name].cpu())
            if _digest(inside) != self._digests[name]:
                yield f"its input {name}"
            elif not (same_bytes(front, self._front(name)) and same_bytes(back, self._guard)):
                yield f"the memory next to its input {name}"

    def _front(self, name: str) -> Tensor:
        """torch_npu doubles a 4-bit tensor's sizes but not its offset, so that must be 0."""
        return self._guard if self._with_offset and self._specs[name].format.bits != 4 else self._guard[:0]

    def _parts(self, name: str, buffer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        start, end = len(self._front(name)), len(buffer) - len(self._guard)
        return buffer[:start], buffer[start:end], buffer[end:]


def as_values(specs: Mapping[str, TensorSpec], tensors: Mapping[str, Tensor]) -> Inputs[Value]:
    return Inputs({name: Value(tensors[name], spec.format, spec.block) for name, spec in specs.items()})
