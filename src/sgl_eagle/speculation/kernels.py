"""Whether this server runs the Triton kernels or their torch references."""

from sglang.srt.runtime_context import get_device, get_spec


def uses_triton() -> bool:
    default = "triton" if get_device().device == "cuda" else "torch"
    return (get_spec().eagle_kernels or default) == "triton"
