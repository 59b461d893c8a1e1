"""Test harness for Ascend MC2 operators. `process_group` is its only public Python name."""

from mc2_harness.devices.groups import process_group

__all__ = ["process_group"]
__version__ = "1.0.0"
