"""The cpu kernels of every shipped family."""

from mc2_harness.devices.cpu_kernels import library
from op_class.registry import operators


def kernels():
    operators()
    return library.kernels()
