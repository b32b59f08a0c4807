"""Host memory: tensors whose pages are committed lazily, and Python's garbage collector."""

import contextlib
import gc
import math
import mmap
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.zeros` writes every page. The OS's zero pages cost nothing until written."""
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(1, count) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Linux may be built without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)[:count].view(*shape)


@contextlib.contextmanager
def freeze_gc(_enable_cudagraph_gc: bool) -> Iterator[None]:
    """Replaces SGLang's, whose two full collections take longer than a CPU's graph captures do."""
    gc.freeze()
    yield
