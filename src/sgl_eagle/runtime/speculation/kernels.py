"""Whether this server runs the Triton kernels or their torch references."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_device, get_spec

_fallen_back = False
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
