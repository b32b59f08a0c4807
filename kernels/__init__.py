"""Triton kernels, each beside its launcher and its torch reference."""
