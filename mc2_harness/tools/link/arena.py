"""The device memory that blocks are written from and to, and the bytes that they carry."""

import numpy as np
import torch

from mc2_harness.devices.device import Device
from mc2_harness.tools.link.bursts import Difference, first_difference

# An odd number of words, so that the pattern does not repeat from one block to another.
_PATTERN_BYTES = 4 * (2**19 + 1)


class Arena:
    """A block has the same offset on both sides, so a correct transfer copies the sender's pattern."""

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        self.memory = torch.empty(size, dtype=torch.uint8, device=device.torch_device)
        # Without zeros, so that a byte which never arrives is wrong too.
        pattern = np.random.default_rng(0).integers(1, 256, _PATTERN_BYTES, dtype=np.uint8)
        self._pattern = torch.from_numpy(pattern).to(device.torch_device)

    def fill(self, size: int) -> None:
        for piece in self.memory[:size].split(_PATTERN_BYTES):
            piece.copy_(self._pattern[: len(piece)])
        self._device.synchronize()

    def clear(self, size: int) -> None:
        self.memory[:size].zero_()
        self._device.synchronize()

    def first_difference(self, size: int) -> Difference | None:
        for index, piece in enumerate(self.memory[:size].split(_PATTERN_BYTES)):
            if found := first_difference(piece, self._pattern[: len(piece)]):
                return found._replace(offset=index * _PATTERN_BYTES + found.offset)
        return None
