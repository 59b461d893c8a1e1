"""What a package's C++ extension does: it describes torch's tensors to an aclnn symbol, and calls that."""

import ctypes
import sys

import torch

from standin_cann import dispatch
from standin_cann.process import LIBRARY

# torch's dtypes, and torch_npu's codes for those that torch lacks, as ACL numbers them.
ACL_DTYPES = {
    "torch.float32": 0,
    "torch.float16": 1,
    "torch.int8": 2,
    "torch.int32": 3,
    "torch.uint8": 4,
    "torch.int64": 9,
    "torch.float64": 11,
    "torch.bool": 12,
    "torch.bfloat16": 27,
    "torch.float8_e5m2": 35,
    "torch.float8_e4m3fn": 36,
    "torch.float8_e8m0fnu": 37,
    "290": 34,
    "291": 35,
    "292": 36,
    "293": 37,
}
LIBRARY.aclGetRecentErrMsg.restype = ctypes.c_char_p
_libraries = []


def call(symbol, *arguments):
    """A pair (tensor, code) is a tensor whose bytes have another dtype. dynamo cannot trace this."""
    torch.npu.synchronize()
    records = []
    words = [_word(each, records) for each in arguments if not isinstance(each, float)]
    double = next((each for each in arguments if isinstance(each, float)), 0.0)
    size, executor = ctypes.c_uint64(), ctypes.c_uint64()
    results = map(ctypes.addressof, (size, executor))
    status = _run(f"{symbol}GetWorkspaceSize", *words, *results, double=double) or _run(
        symbol, 0, 0, executor.value
    )
    if status:
        raise RuntimeError(
            f"call {symbol} failed, error code is {status}\n{LIBRARY.aclGetRecentErrMsg().decode()}"
        )


def registered(schema, allocate, launch):
    """An operator of torch, which graphs can hold. `launch` gets the arguments, and then the outputs."""
    namespace, _, signature = schema.partition("::")
    name = signature.partition("(")[0]

    def run(*arguments):
        outputs = allocate(*arguments)
        launch(*arguments, outputs)
        return outputs

    library = torch.library.Library(namespace, "FRAGMENT")
    _libraries.append(library)
    library.define(signature)
    library.impl(name, run, "PrivateUse1")
    library.impl(name, allocate, "Meta")
    operator = getattr(getattr(torch.ops, namespace), name).default
    if "torchair._ge_concrete_graph.fx2ge_converter" in sys.modules:
        _give_converter(operator, name)
    return operator


def communicator_name(group):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(torch.distributed.get_rank())


def _give_converter(operator, name):
    import torchair
    from torchair._ge_concrete_graph.compat_ir import ge_op

    @torchair.register_fx_node_ge_converter(operator)
    def convert(*arguments, meta_outputs=None):
        inputs = {f"x{index}": x for index, x in enumerate(arguments) if isinstance(x, torchair.ge.Tensor)}
        return ge_op(name, inputs=inputs, outputs=[f"y{i}" for i in range(len(operator._schema.returns))])


def _run(name, *words, double=0.0):
    array = (ctypes.c_uint64 * dispatch.WORDS)(*words)
    array[-1] = ctypes.c_uint64.from_buffer(ctypes.c_double(double)).value
    return dispatch.callback(name.encode(), array)


def _word(argument, records):
    """`records` keeps the memory of each argument until the call ends."""
    if argument is None or isinstance(argument, int):
        return argument or 0
    if isinstance(argument, str):
        record = ctypes.create_string_buffer(argument.encode())
    elif isinstance(argument, list):
        record = _words(len(argument), *(_word(item, records) for item in argument))
    else:
        record = _described(*(argument if isinstance(argument, tuple) else (argument, None)))
    records.append(record)
    return ctypes.addressof(record)


def _described(tensor, code):
    """The record of native/descriptors.c. As in MindSpeed, the storage and the offset are given apart."""
    if tensor.device.type != "npu":
        raise RuntimeError(f"expected a tensor on the npu, but it is on the {tensor.device.type}")
    shape, strides = ([*values, *[0] * 8][:8] for values in (tensor.shape, tensor.stride()))
    head = ACL_DTYPES[str(code or tensor.dtype)], 2, tensor.storage_offset(), tensor.dim(), tensor.dim()
    return _words(*head, tensor.untyped_storage().data_ptr(), *shape, *strides, *shape)


def _words(*values):
    return (ctypes.c_int64 * len(values))(*values)
