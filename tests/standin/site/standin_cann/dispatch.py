"""Receives every call from native/bridge.c. Importing this module installs the callback."""

import ctypes
import traceback

import numpy as np

from standin_cann import (  # noqa: F401 (they fill the table)
    aclnn,
    distribute,
    fused,
    hccl,
    layouts,
    matmuls,
    mega_moe,
    quantised_exchanges,
    small,
    unbound,
)
from standin_cann.process import INTERNAL, LIBRARY, CannError, log_call, report

WORDS = 49
DIRECT = hccl.SET_UP | hccl.COLLECTIVES | layouts.FUNCTIONS


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
def callback(c_name, c_words):
    name, words = c_name.decode(), c_words[:WORDS]
    symbol = name.removesuffix("GetWorkspaceSize")
    try:
        if name in hccl.COLLECTIVES:
            log_call(name, {})
        with np.errstate(all="ignore"):
            if name != symbol:
                aclnn.get_workspace_size(symbol, words)
            else:
                DIRECT.get(name, aclnn.launch)(*words)
    except CannError as error:
        report(symbol, error)
        return error.status
    except BaseException as error:  # ctypes would print it and report success
        report(symbol, CannError(INTERNAL, f"{symbol} raised {error!r}\n{traceback.format_exc()}"))
        return INTERNAL
    return 0


ctypes.c_void_p.in_dll(LIBRARY, "standin_callback").value = ctypes.cast(callback, ctypes.c_void_p).value
