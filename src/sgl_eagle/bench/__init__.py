"""Benchmarks: the sweep across concurrency, its report, and the kernels' timings."""
