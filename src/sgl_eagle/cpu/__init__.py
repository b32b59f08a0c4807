"""The portable CPU backend: plain torch in place of SGLang's AMX-only and Triton kernels.

The patches import this package only when SGLang's platform is the CPU.
"""
