"""The npu and the cpu behind one interface."""
