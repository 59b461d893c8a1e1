"""The table of aclnn symbols, and their two-step call: describe the work, then launch it."""

import ctypes
import itertools
import json
import os

import numpy as np

from standin_cann.memory import Tensor, array_at, items_at, scalar_at, widened
from standin_cann.process import NO_KERNEL, CannError, card, log_call

FAULTS = json.loads(os.environ["STANDIN_FAULTS"])
POINTERS = {
    "": Tensor,
    "out": Tensor,
    "optional": lambda address: Tensor(address) if all(Tensor(address).shape) else None,  # empty: absent
    "tensors": lambda address: [Tensor(item) for item in items_at(address)],
    "outs": lambda address: [Tensor(item) for item in items_at(address)],
    "scalar": scalar_at,
    "ints": items_at,
    "str": lambda address: ctypes.string_at(address).decode(),
}
NUMBERS = {"int": ctypes.c_int64, "int32": ctypes.c_int32, "int8": ctypes.c_int8}
# Most calls are these, and describing one costs more than computing it.
UNLOGGED = {"aclnnInplaceCopy", "aclnnInplaceFillScalar"}
_symbols, _executors, _executor_ids = {}, {}, itertools.count(1)


class Arguments(dict):
    """Values by attribute. Those that a symbol lacks are None, so that versions can share one function."""

    __getattr__ = dict.get


def define(names, signature, compute, check=None):
    """Implements the symbols `names` (without "aclnn").

    `signature` lists the C arguments as name:kind; a bare name is an input tensor. `compute` gets them with
    tensors as numpy arrays, and returns the values of the "out" arguments, which are cast as they are stored.
    `check` gets them with tensors as `Tensor`, and may refuse the call.
    """
    parameters = dict(parameter.partition(":")[::2] for parameter in signature.split())
    _symbols.update({f"aclnn{name}": (parameters, compute, check) for name in names.split()})


def get_workspace_size(symbol, words):
    if symbol not in _symbols:
        log_call(symbol, {})
        raise not_implemented(symbol)
    parameters, compute, check = _symbols[symbol]
    for place, kind in enumerate(parameters.values()):
        if kind in ("float", "double"):
            words = [*words[:place], words[-1], *words[place:]]
    pairs = zip(parameters.items(), words, strict=False)
    arguments = Arguments({name: _decoded(kind, word) for (name, kind), word in pairs})
    if symbol not in UNLOGGED:
        log_call(symbol, _each_tensor(arguments, Tensor.describe))
    effect = _fault(symbol, next(iter(arguments.values())))
    if effect == "missing":
        raise not_implemented(symbol)
    if isinstance(effect, int):
        raise CannError(effect, f"{symbol} was told to refuse this call.")
    if check:
        check(arguments)
    outputs = [arguments[name] for name, kind in parameters.items() if kind in ("out", "outs")]
    executor = next(_executor_ids)
    _executors[executor] = compute, arguments, outputs, effect == "wrong"
    for address, value in zip(words[len(parameters) :], (0, executor), strict=False):
        array_at(address, 1, np.uint64)[0] = value


def launch(_workspace, _size, executor, *_):
    compute, arguments, outputs, wrong = _executors.pop(executor)
    results = compute(_each_tensor(arguments, Tensor.read))
    results = results if isinstance(results, tuple) else (results,)
    if isinstance(outputs[0], list):
        outputs = outputs[0]
    for output, result in itertools.zip_longest(outputs, results):
        if output and all(output.shape):
            output.write(np.reshape(result, output.shape))
    if wrong:
        values = widened(outputs[0].read())
        values.flat[0] += 1 + np.abs(values).max()
        outputs[0].write(values)


def not_implemented(symbol):
    return CannError(NO_KERNEL, f"the stand-in does not implement {symbol}")


def _decoded(kind, word):
    if kind == "bool":
        return bool(word & 0xFF)
    if kind == "float":
        return float(np.uint32(word & 0xFFFFFFFF).view(np.float32))
    if kind == "double":
        return float(np.uint64(word).view(np.float64))
    if kind in NUMBERS:
        return NUMBERS[kind](word).value
    return POINTERS[kind](word) if word else None


def _each_tensor(value, convert):
    if isinstance(value, Arguments):
        return Arguments({name: _each_tensor(item, convert) for name, item in value.items()})
    if isinstance(value, list):
        return [_each_tensor(item, convert) for item in value]
    return convert(value) if isinstance(value, Tensor) else value


def _fault(symbol, first):
    for fault in FAULTS:
        here = fault["symbol"] == symbol and fault["rank"] in (None, card())
        if here and (fault["shape"] is None or fault["shape"] == first.shape):
            return fault["effect"]
    return None
