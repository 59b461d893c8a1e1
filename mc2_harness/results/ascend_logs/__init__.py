"""Reads what CANN, HCCL and torch_npu report: exception text, host logs and device logs."""
