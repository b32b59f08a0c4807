"""Whether this server runs the Triton kernels or their torch references."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_device, get_spec

from sgl_eagle.kernels.copy_drafts import copy_drafts

_fallen_back = _copying_failed = False
# A device without Triton may set its own kernels for picking a chain's drafts and for copying.
native_pick: Callable[..., Any] | None = None
native_copy: Callable[..., Any] | None = None


def uses_triton() -> bool:
    """Do not cache the result: the kernels' self-check can change it, before graph capture."""
    default = "triton" if get_device().device == "cuda" else "torch"
    return not _fallen_back and (get_spec().eagle_kernels or default) == "triton"


def fall_back_to_torch() -> None:
    global _fallen_back
    _fallen_back = True


def copy_kernel() -> Callable[..., Any] | None:
    """None if it failed its check. Its reference is too slow to serve in its place."""
    if _copying_failed:
        return None
    return copy_drafts if get_spec().eagle_kernels == "triton" else native_copy or copy_drafts


def stop_copying() -> None:
    global _copying_failed
    _copying_failed = True
