"""The portable CPU backend: what stands in for a GPU's kernels, and for its graphs.

The patches import this package only when SGLang's platform is the CPU.
"""
