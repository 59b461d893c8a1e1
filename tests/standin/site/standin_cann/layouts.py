"""Casts to and from the NZ layout, by either of the two routes that torch_npu takes."""

import ctypes

import numpy as np

from standin_cann.aclnn import define, not_implemented
from standin_cann.memory import NZ, NZ_32_WIDE, Tensor, array_at
from standin_cann.process import log_call

# What each cast made, by address. A package's extension cannot describe a layout itself.
cast_tensors = {}


def nz_storage_shape(source, _format, _dtype, shape_out, rank_out, format_out, *_):
    """NZ cuts a matrix into tiles of 16 rows by 32 bytes, and stores them a column of tiles at a time."""
    tensor = Tensor(source)
    *batch, rows, columns = tensor.shape
    width = 32 // tensor.dtype.itemsize
    shape = [*batch, -(-columns // width), -(-rows // 16), 16, width]
    malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", ctypes.CDLL(None)))
    address = malloc(8 * len(shape))  # the caller frees it
    array_at(address, len(shape), np.int64)[:] = shape
    array_at(shape_out, 1, np.uint64)[0] = address
    array_at(rank_out, 1, np.uint64)[0] = len(shape)
    array_at(format_out, 1, np.int32)[0] = NZ_32_WIDE if "float4" in tensor.dtype.name else NZ


def compiled_operator(c_name, _inputs, source, source_data, _outputs, target, target_data, *_):
    def first_tensor(descriptions, buffers):
        tensor = Tensor(array_at(descriptions, 1, np.int64).item())
        tensor.data = array_at(buffers, 1, np.int64).item()
        return tensor

    name = ctypes.string_at(c_name).decode()
    log_call(name, {})
    if name not in ("Identity", "TransData"):
        raise not_implemented(name)
    note_cast(first_tensor(target, target_data))
    first_tensor(target, target_data).write(first_tensor(source, source_data).read())


def note_cast(target):
    cast_tensors[target.data] = target


define("NpuFormatCast", "x y:out", lambda a: a.x, lambda a: note_cast(a.y))
FUNCTIONS = {
    "aclnnNpuFormatCastCalculateSizeAndFormat": nz_storage_shape,
    "aclopCompileAndExecute": compiled_operator,
    "aclopCompileAndExecuteV2": compiled_operator,
}
