"""Pools that take memory only as they are used."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.zeros` writes every page. The kernel's own zero pages cost nothing until written."""
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(1, count) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)[:count].view(*shape)
