"""Test harness for Ascend MC2 operators."""
