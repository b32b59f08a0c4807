"""Copy drafts: the Triton kernel of this name, on the calling thread.

It opens a round, when the other cores are streaming the last round's tokens. Waiting for a second
thread then takes far longer than the search.
"""

from typing import Any

from numba import int32, uint32
from torch import Tensor

from sgl_eagle.kernels.copy_drafts import (
    COPIED,
    COPY,
    FORK,
    MATCH,
    MAX_MATCH,
    RIVAL,
    check_arguments,
)
from sgl_eagle.runtime.cpu.graphs.capture import leaf
from sgl_eagle.runtime.cpu.kernels.launch import CpuKernel, Ints, Longs, inline, share

_BLOCK = 128


@leaf
def copy_drafts(
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    chains: Tensor,
    settings: Tensor,
    drafts: Tensor,
    report: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = (table, rows, lengths, chains, settings, drafts, report)
    check_arguments(*tensors)
    _copy_drafts.run_serially(*tensors, *drafts.shape, table.shape[1], chains.shape[1])
    return drafts, report, table


@inline
def _has_candidate(table: Any, start: int, root: int, back: int, wanted: int) -> bool:
    """Whether a block holds the root with `wanted` that far before it. LLVM vectorises this."""
    least = uint32(1)
    for at in range(start, start + _BLOCK):
        least = min(least, uint32((table[at] ^ root) | (table[at - back] ^ wanted)))
    return least == 0


@inline
def _longest_match(table: Any, first: int, last: int, root: int) -> tuple[int, int]:
    """The length and end of the best match in table[first:last], with the root at `last`."""
    best, best_end, stop = 0, first, last
    while stop > first + best and best < MAX_MATCH:
        # The search runs backwards, so only a longer match wins, and that must agree at `best`.
        start, back = max(stop - _BLOCK, first + best), best
        wanted = table[last - back] if back else root
        if stop - start < _BLOCK or _has_candidate(table, start, root, back, wanted):
            for end in range(stop - 1, start - 1, -1):
                if (table[end] ^ root) | (table[end - back] ^ wanted) == 0:
                    match, limit = 1, min(MAX_MATCH, end - first + 1)
                    while match < limit and table[end - match] == table[last - match]:
                        match += 1
                    if match > best:
                        best, best_end = match, end
        stop = start
    return best, best_end


@CpuKernel
def _copy_drafts(
    part: int,
    parts: int,
    table: Ints,
    rows: Ints,
    lengths: Longs,
    chains: Longs,
    settings: Ints,
    drafts: Longs,
    report: Ints,
    batch: int,
    depth: int,
    width: int,
    nodes: int,
) -> None:
    steps, min_match = settings[0], settings[1]
    for request in share(batch, part, parts):
        has_row = rows[request] >= 0 and lengths[request] <= width
        first, root = rows[request] * width, int32(chains[request * nodes])
        last = first + lengths[request] if has_row else first
        match, end = _longest_match(table, first, last, root)

        chain, at = request * nodes + 1, request * (COPY + depth + 1)
        for k in range(depth + 1):
            source = end + 1 + k % max(last - end, 1)
            report[at + COPY + k] = -1 if match == 0 else table[source] if source < last else root
        fork = 0
        while fork < steps and report[at + COPY + fork] == chains[chain + fork]:
            fork += 1
        copied = report[at + COPY] >= 0 and (0 < steps == fork or match + fork >= min_match)
        report[at + MATCH], report[at + FORK], report[at + COPIED] = match, fork, copied
        report[at + RIVAL] = chains[chain + fork] if fork < steps else -1

        for k in range(depth):
            rival = chains[chain + k] if k < steps else 0
            drafts[request * depth + k] = max(report[at + COPY + k], 0) if copied else rival
        if has_row:
            for k in range(min(1 + depth, first + width - last)):
                table[last + k] = drafts[request * depth + k - 1] if k else root
