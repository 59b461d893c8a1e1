"""Names the fault of a failed case. Runs only after a failure, on all ranks together."""
