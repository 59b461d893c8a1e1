"""Wraps the real kernels in seeded faults and in correct variants, to measure the verdict itself."""
