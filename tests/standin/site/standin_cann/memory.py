"""Device memory as numpy arrays."""

import ctypes

import en_dtypes
import ml_dtypes
import numpy as np

# The second is for fp4 that meets fp8. Its tiles are 32 elements wide, as those of fp8 are.
NZ, NZ_32_WIDE = 29, 51
DTYPES = {
    0: np.float32,
    1: np.float16,
    2: np.int8,
    3: np.int32,
    4: np.uint8,
    6: np.int16,
    9: np.int64,
    10: np.uint64,
    11: np.float64,
    12: np.bool_,
    27: ml_dtypes.bfloat16,
    29: ml_dtypes.int4,
    34: en_dtypes.hifloat8,
    35: ml_dtypes.float8_e5m2,
    36: ml_dtypes.float8_e4m3fn,
    37: en_dtypes.float8_e8m0,
    40: en_dtypes.float4_e2m1,
    41: en_dtypes.float4_e1m2,
}
TWO_PER_BYTE = (29, 40, 41)


def array_at(address, count, dtype):
    size = int(count) * np.dtype(dtype).itemsize
    memory = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return np.frombuffer(memory, np.uint8).view(dtype)


def items_at(address):
    """The words of an aclIntArray or aclTensorList."""
    return array_at(address + 8, array_at(address, 1, np.int64)[0], np.int64).tolist()


def scalar_at(address):
    return widened(array_at(address + 8, 1, DTYPES[array_at(address, 1, np.int64)[0]])).item()


def widened(values):
    """Narrow floats as float32, which holds them exactly; other values as they are."""
    return values if values.dtype.kind in "biu" or values.dtype == np.float64 else values.astype(np.float32)


def cast(values, dtype):
    return values if values.dtype == dtype else widened(values).astype(dtype)


class Tensor:
    """An aclTensor. Its memory is read only on demand, as earlier operators may still be queued."""

    def __init__(self, address):
        record = (ctypes.c_int64 * 30).from_address(address)[:]
        code, self.format, self.offset, rank, storage_rank, self.data = record[:6]
        self.format = NZ if self.format == NZ_32_WIDE else self.format
        self.shape, self.strides = record[6 : 6 + rank], record[14 : 14 + rank]
        self.storage_shape = record[22 : 22 + storage_rank]
        self.dtype, self.packed = np.dtype(DTYPES[code]), code in TWO_PER_BYTE

    def describe(self):
        layout = "NZ" if self.format == NZ else "ND"
        return {"dtype": self.dtype.name, "shape": self.shape, "strides": self.strides, "format": layout}

    def read(self):
        return self._view(self._elements()).copy()

    def write(self, values):
        elements = self._elements()
        self._view(elements)[...] = cast(np.asarray(values), self.dtype)
        if self.format == NZ:
            *batch, columns, rows, height, width = self.storage_shape
            elements = elements.reshape(*batch, rows * height, columns, width).swapaxes(-2, -3).ravel()
        if self.format == NZ and not self.packed:
            array_at(self.data, elements.size, self.dtype)[:] = elements
        elif self.packed:
            nibbles = elements.view(np.uint8) & 15
            array_at(self.data, elements.size // 2, np.uint8)[:] = nibbles[::2] | nibbles[1::2] << 4

    def _elements(self):
        """The storage, one element an item, with NZ's tiles put back into (padded) rows."""
        if self.format == NZ:
            *batch, columns, rows, height, width = self.storage_shape
            tiles = self._unpacked(np.prod(self.storage_shape))
            return tiles.reshape(*batch, columns, rows * height, width).swapaxes(-2, -3).flatten()
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self._unpacked(self.offset + last + 1 if all(self.shape) else 0)

    def _unpacked(self, count):
        if not self.packed:
            return array_at(self.data, count, self.dtype)
        pairs = array_at(self.data, (count + 1) // 2, np.uint8)
        return np.stack([pairs & 15, pairs >> 4], axis=-1).ravel().view(self.dtype)

    def _view(self, elements):
        if self.format == NZ:
            *batch, columns, _, _, width = self.storage_shape
            padded = elements.reshape(*batch, -1, columns * width)
            if self.strides[-2] < self.strides[-1]:
                padded = padded.swapaxes(-1, -2)
            return padded[..., : self.shape[-2], : self.shape[-1]]
        size = self.dtype.itemsize
        bits = elements[self.offset :].view(f"u{size}")
        strides = [stride * size for stride in self.strides]
        return np.lib.stride_tricks.as_strided(bits, self.shape, strides).view(self.dtype)
