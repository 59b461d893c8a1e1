"""The names under which the first release offered registration."""

from mc2_harness.op_interface.loading import load_operators as operators
from mc2_harness.op_interface.loading import register

__all__ = ["operators", "register"]
