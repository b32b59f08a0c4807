"""Checks and timings for a GPU machine that has PyTorch and no network. See docs/gpu-bundle.md."""
