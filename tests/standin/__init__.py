"""Stand-in CANN libraries, over which the real torch_npu wheel runs without an NPU."""
