"""Torch operations that only move rows, recorded as kernel launches.

Between two GEMMs, torch's own code has left the CPU's caches, and a small copy costs 0.1 ms.
"""

from typing import Any

import torch
from torch import Tensor

from sgl_eagle.runtime.cpu.kernels.launch import Bytes, CpuKernel, Longs, share

aten = torch.ops.aten


def launch_copies(op: Any, args: tuple[Any, ...], out: Any) -> bool:
    """Launch what computes `out` for this call of `op`. False if this is no such operation."""
    index = None
    if op is aten.copy_.default:
        pairs = [(out, args[1])]
    elif op is aten.clone.default:
        pairs = [(out, args[0])]
    elif op is aten.cat.default and all(part.dim() == out.dim() for part in args[0]):
        axis = args[1] if len(args) > 1 else 0
        pieces = out.split([part.shape[axis] for part in args[0]], axis)
        pairs = list(zip(pieces, args[0], strict=True))
    elif op is aten.embedding.default or (op is aten.index.Tensor and len(args[1]) == 1):
        pairs, index = [(out, args[0])], args[1] if op is aten.embedding.default else args[1][0]
        if index.dtype != torch.int64 or index.dim() != 1 or not index.is_contiguous():
            return False
    else:
        return False
    if not all(_kernel_can_copy(*pair, gathers=index is not None) for pair in pairs):
        return False
    for to, source in pairs:
        size, table_rows = to.element_size(), -1 if index is None else len(source)
        width = to.shape[1] * size if to.dim() == 2 else size
        _copy_rows(
            to,
            source,
            index,
            len(to),
            table_rows,
            width,
            to.stride(0) * size,
            source.stride(0) * size,
        )
    return True


def _kernel_can_copy(to: Tensor, source: Any, gathers: bool) -> bool:
    return (
        isinstance(source, Tensor)
        and to.dtype == source.dtype
        and to.dim() == source.dim() in (1, 2)
        and to.shape[gathers:] == source.shape[gathers:]
        and (to.dim() == 1 or to.shape[1] == 1 or to.stride(1) == source.stride(1) == 1)
    )


@CpuKernel
def _copy_rows(
    part: int,
    parts: int,
    to: Bytes,
    source: Bytes,
    index: Longs,
    rows: int,
    table_rows: int,
    width: int,
    to_stride: int,
    source_stride: int,
) -> None:
    for row in share(rows, part, parts):
        picked, at = row if table_rows < 0 else index[row], row * to_stride
        if table_rows >= 0 and not -table_rows <= picked < table_rows:
            for n in range(width):
                to[at + n] = -1  # A kernel cannot raise. These bytes are NaN, or -1.
            continue
        start = (picked + table_rows if picked < 0 else picked) * source_stride
        for n in range(width):
            to[at + n] = source[start + n]
