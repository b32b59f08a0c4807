"""Copy drafts: find the longest earlier match of a request's suffix, and draft what followed it.

The search is split over many programs, and reads each token once to compare it with the root. A
second launch takes the best of the splits, and chooses between the copy and the drafter's chain.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .support.kernel import Kernel, Shape

MAX_MATCH = 32
# The columns of a report. The copy takes the last depth + 1.
MATCH, FORK, RIVAL, COPIED, COPY = range(5)
MAX_WIDTH = 1 << 25
EXAMPLE_TOKENS = 256_000

_MAX_MATCH, _MATCH, _FORK, _RIVAL, _COPIED, _COPY = map(
    tl.constexpr, (MAX_MATCH, MATCH, FORK, RIVAL, COPIED, COPY)
)
# A match is packed as its length * _ENDS + its end. So the largest is the longest, then the latest.
_ENDS = tl.constexpr(MAX_WIDTH)
_MIN_SPLITS, _MAX_SPLITS = 32, tl.constexpr(256)
# A larger batch gets fewer splits, as a program that finds no work still has to be scheduled.
_PROGRAMS = 4096
_EXAMPLE_STEPS, _EXAMPLE_DEPTH = 3, 7


class SearchTiling(NamedTuple):
    splits: int  # the most programs for one request, up to _MAX_SPLITS
    block: int  # the tokens in one step of a program


GPU_TILING = SearchTiling(_MAX_SPLITS.value, 1024)
# Triton's interpreter takes time per operation, not per element, so it gets larger blocks.
_INTERPRETER_TILING = SearchTiling(2, 1 << 15)


def copy_drafts(
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    chains: Tensor,
    settings: Tensor,
    drafts: Tensor,
    report: Tensor,
    tiling: SearchTiling | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Two launches, whose grids depend only on shapes, with no host synchronisation.

    table: [table rows, width] int32, each request's tokens. A negative one is never drafted.
    rows: [batch] int32, each request's row of the table, or -1 for padding.
    lengths: [batch] int64, the tokens in that row. The root comes next, and is not in it yet.
    chains: [batch, 1 + max_steps] int64, the root and then the drafter's drafts.
    settings: [2] int32, `steps`, which is how many of those drafts are valid, and `min_match`.
    drafts: [batch, depth] int64, written: the copy if it is chosen, or else the chain and then 0s.
    report: [batch, COPY + depth + 1] int32, written:
        MATCH: the length of the longest earlier match of the suffix, up to MAX_MATCH.
        FORK: how many of the chain's drafts the copy starts with.
        RIVAL: the chain's next draft, or -1 if there is none.
        COPIED: whether the copy is chosen.
        COPY: what followed the latest such match, repeated if it reaches the root, or else -1s.

    The copy is chosen if it starts with the whole chain, or if MATCH + FORK reaches `min_match`.
    The root and the drafts are appended to the row, as far as they fit. Padding, and a request
    that has outgrown its row, match nothing and append nothing. Returns drafts, report and table.
    """
    check_arguments(table, rows, lengths, chains, settings, drafts, report)
    (batch, depth), width = drafts.shape, table.shape[1]
    if batch:
        interpreted = not isinstance(search_suffix_kernel, triton.JITFunction)
        splits, block = tiling or (_INTERPRETER_TILING if interpreted else GPU_TILING)
        splits = min(splits, triton.cdiv(width, block), max(_PROGRAMS // batch, _MIN_SPLITS))
        matches = table.new_empty((batch, splits))
        shared = (table, rows, lengths, chains, matches, width, chains.shape[1], splits)
        search_suffix_kernel[(batch, splits)](*shared, BLOCK=block, num_warps=4)
        lanes = max(triton.next_power_of_2(depth + 1), 32)
        fill_drafts_kernel[(batch,)](
            *shared, settings, drafts, report, depth, LANES=lanes, num_warps=1
        )
    return drafts, report, table


def copy_drafts_reference(
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    chains: Tensor,
    settings: Tensor,
    drafts: Tensor,
    report: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """`copy_drafts` in torch. It reads the lengths on the host, so it cannot serve."""
    check_arguments(table, rows, lengths, chains, settings, drafts, report)
    (steps, min_match), depth = settings.tolist(), drafts.shape[1]
    for request, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        has_row = row >= 0 and length <= table.shape[1]
        root, chain = chains[request, :1], chains[request, 1 : 1 + steps]
        tokens = torch.cat([table[row, :length], root]) if has_row else root
        match, end = _longest_match(tokens)
        period = tokens[end + 1 :] if match else torch.full_like(root, -1)
        copy = period[torch.arange(depth + 1, device=table.device) % len(period)]
        fork = int((copy[:steps] == chain).cumprod(0).sum())
        rival = int(chain[fork]) if fork < steps else -1
        copied = int(copy[0]) >= 0 and (0 < steps == fork or match + fork >= min_match)
        padded_chain = torch.cat([chain, chain.new_zeros(depth - steps)])
        drafts[request] = copy[:depth].clamp(min=0) if copied else padded_chain
        report[request] = torch.cat([copy.new_tensor([match, fork, rival, copied]), copy])
        if has_row:
            room = table[row, length : length + 1 + depth]
            room.copy_(torch.cat([root, drafts[request]])[: len(room)])
    return drafts, report, table


def _longest_match(tokens: Tensor) -> tuple[int, int]:
    """The length and the end of the latest longest earlier match of the suffix."""
    ends, found = (tokens[:-1] == tokens[-1]).nonzero()[:, 0], (0, 0)
    while len(ends) and found[0] < MAX_MATCH:
        match = found[0] + 1
        found, ends = (match, int(ends[-1])), ends[ends >= match]
        ends = ends[tokens[ends - match] == tokens[-1 - match]]
    return found


def check_arguments(
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    chains: Tensor,
    settings: Tensor,
    drafts: Tensor,
    report: Tensor,
) -> None:
    """Assert the shapes and types that `copy_drafts` documents."""
    (batch, depth), width, nodes = drafts.shape, table.shape[1], chains.shape[1]
    assert 1 <= width <= MAX_WIDTH, f"table: found a width of {width}, expected 1 to {MAX_WIDTH}"
    assert 1 <= nodes <= 1 + depth, f"chains: found {nodes} columns, expected 1 to {1 + depth}"
    for name, tensor, *expected in (
        ("table", table, torch.int32, (len(table), width)),
        ("rows", rows, torch.int32, (batch,)),
        ("lengths", lengths, torch.int64, (batch,)),
        ("chains", chains, torch.int64, (batch, nodes)),
        ("settings", settings, torch.int32, (2,)),
        ("drafts", drafts, torch.int64, (batch, depth)),
        ("report", report, torch.int32, (batch, COPY + depth + 1)),
    ):
        found = [tensor.dtype, tuple(tensor.shape)]
        assert found == expected, f"{name}: found {found}, expected {expected}"
        assert tensor.is_contiguous(), f"{name} must be contiguous"


@triton.jit
def _locate_row(
    table_ptr: tl.tensor, rows_ptr: tl.tensor, lengths_ptr: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row, its length, and whether the request has one. If not, the length is 0."""
    row, length = tl.load(rows_ptr + tl.program_id(0)), tl.load(lengths_ptr + tl.program_id(0))
    has_row = (row >= 0) & (length <= width)
    return table_ptr + row.to(tl.int64) * width, tl.where(has_row, length, 0).to(tl.int32), has_row


# Nothing is specialised, so one binary serves every batch, width, depth and slice of a buffer.
@triton.jit(do_not_specialize=range(8))
def search_suffix_kernel(
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    chains_ptr: tl.tensor,
    matches_ptr: tl.tensor,
    width: tl.tensor,
    nodes: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    request, split = tl.program_id(0), tl.program_id(1)
    row_ptr, length, _ = _locate_row(table_ptr, rows_ptr, lengths_ptr, width)
    root = tl.load(chains_ptr + request * nodes).to(tl.int32)
    # The splits take turns at the blocks from the latest back, so they share any length evenly.
    start = ((length + BLOCK - 1) // BLOCK - 1 - split) * BLOCK
    back = tl.arange(0, _MAX_MATCH)
    suffix = tl.load(row_ptr + length - back, mask=(back > 0) & (back <= length) & (start >= 0))
    suffix = tl.where(back > 0, suffix, root)
    best = tl.full((), 0, tl.int32)
    while (start >= 0) & (best < _MAX_MATCH * _ENDS):
        ends = start + tl.arange(0, BLOCK)
        alive = (ends < length) & (tl.load(row_ptr + ends, mask=ends < length) == root)
        end = tl.max(tl.where(alive, ends, -1))
        # The latest survivor is measured in one step. An earlier one can beat it only by matching
        # where it failed. So no offset is tried twice, and a run of one token takes a single step.
        while end >= 0:
            earlier = tl.load(row_ptr + end - back, mask=back <= end)
            match = tl.min(tl.where((back <= end) & (earlier == suffix), _MAX_MATCH, back))
            best = tl.maximum(best, match * _ENDS + end)
            alive &= (ends >= match) & (ends < end) & (match < _MAX_MATCH)
            wanted = tl.load(row_ptr + length - match)
            alive &= tl.load(row_ptr + ends - match, mask=alive) == wanted
            end = tl.max(tl.where(alive, ends, -1))
        start -= splits * BLOCK
    tl.store(matches_ptr + request * splits + split, best)


@triton.jit(do_not_specialize=range(12))
def fill_drafts_kernel(
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    chains_ptr: tl.tensor,
    matches_ptr: tl.tensor,
    width: tl.tensor,
    nodes: tl.tensor,
    splits: tl.tensor,
    settings_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    report_ptr: tl.tensor,
    depth: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    request, k = tl.program_id(0), tl.arange(0, LANES)
    row_ptr, length, has_row = _locate_row(table_ptr, rows_ptr, lengths_ptr, width)
    steps, min_match = tl.load(settings_ptr), tl.load(settings_ptr + 1)
    root = tl.load(chains_ptr + request * nodes)
    chain = tl.load(chains_ptr + request * nodes + 1 + k, mask=k < steps, other=0)
    split = tl.arange(0, _MAX_SPLITS)
    best = tl.max(tl.load(matches_ptr + request * splits + split, mask=split < splits, other=0))
    match, end = best // _ENDS, best % _ENDS

    source = end + 1 + k % tl.maximum(length - end, 1)
    copy = tl.load(row_ptr + source, mask=(match > 0) & (source < length) & (k <= depth))
    copy = tl.where(match > 0, tl.where(source < length, copy, root), -1)
    fork = tl.min(tl.where((k < steps) & (copy != chain), k, steps))
    rival = tl.load(chains_ptr + request * nodes + 1 + fork, mask=fork < steps, other=-1)
    can_draft = tl.max(tl.where(k == 0, copy, -1)) >= 0
    copied = can_draft & (((steps > 0) & (fork == steps)) | (match + fork >= min_match))
    drafts = tl.where(copied, tl.maximum(copy, 0), chain)

    tl.store(drafts_ptr + request * depth + k, drafts, mask=k < depth)
    report_ptr += request * (depth + 1 + _COPY)
    tl.store(report_ptr + _MATCH, match)
    tl.store(report_ptr + _FORK, fork)
    tl.store(report_ptr + _RIVAL, rival)
    tl.store(report_ptr + _COPIED, copied.to(tl.int32))
    tl.store(report_ptr + _COPY + k, copy, mask=k <= depth)
    tl.store(row_ptr + length, root, mask=has_row & (length < width))
    fits = has_row & (k < depth) & (length + 1 + k < width)
    tl.store(row_ptr + length + 1 + k, drafts, mask=fits)


def batch_of(
    table: Tensor,
    rows: Sequence[int],
    lengths: Sequence[int],
    chains: Sequence[Sequence[int]],
    steps: int = 0,
    min_match: int = 4,
    depth: int = _EXAMPLE_DEPTH,
) -> tuple[Tensor, ...]:
    """Arguments on the table's device. The outputs start as -2, so an entry left out shows."""
    batch, settings = len(rows), table.new_tensor([steps, min_match])
    longs = (table.new_tensor(each, dtype=torch.int64) for each in (lengths, chains))
    drafts = table.new_full((batch, depth), -2, dtype=torch.int64)
    report = table.new_full((batch, COPY + depth + 1), -2)
    return table, table.new_tensor(rows), *longs, settings, drafts, report


def example_tokens(rows: int, width: int, vocabulary: int) -> Tensor:
    """By Zipf's law, as in text: token n has a share of about 1 / (n + 1.5) / ln(vocabulary)."""
    uniform = torch.rand(rows, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return (max(vocabulary, 2) ** uniform).int() - 1


def _example(shape: Shape, batch: int, device: torch.device) -> tuple[Tensor, ...]:
    """The root is the commonest token, and no match is long enough to end a search early."""
    length = EXAMPLE_TOKENS // batch
    table = example_tokens(batch, length + 1 + _EXAMPLE_DEPTH, shape.vocabulary).to(device)
    chains = [range(1 + _EXAMPLE_STEPS)] * batch
    return batch_of(table, range(batch), [length] * batch, chains, _EXAMPLE_STEPS)


def _hard_cases(shape: Shape, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
    # Each request is its row's tokens, and its chain.
    requests = [
        ([1, 2, 3, 4, 5], [1, 2, 3, 9]),  # a short match that starts with the whole chain
        ([1, 2, 3, 4, 1], [2, 3, 9, 9]),  # one that the fork makes long enough
        ([1, 2, 3, 1, 5], [1, 2, 9, 9]),  # one that stays too short
        ([1, 2, 3, -1, 1, 2], [3, 4, 5, 6]),  # a copy that starts with a placeholder
        ([1, 2, 3, 4, -1, 1, 2], [3, 7, 7, 7]),  # a placeholder later in it
        ([7] * 40, [7, 8, 8, 8]),  # a run of one token, which fills its row
        ([], [5, 6, 7, 8]),
    ]
    table = torch.tensor([[*tokens, *chain * 10][:40] for tokens, chain in requests])
    lengths, chains = [len(tokens) for tokens, _ in requests], [chain for _, chain in requests]
    # The last request is padding, with a stale length.
    batch = [*range(len(requests)), -1], [*lengths, 5], [*chains, chains[0]]
    yield batch_of(table.to(device, torch.int32), *batch, steps=2, min_match=3)

    # With no drafter. Two splits find a full match, and neither in its first block.
    length = GPU_TILING.splits * GPU_TILING.block + 40_000
    table = example_tokens(1, length + 3, shape.vocabulary)
    table[0, length - 40 :] = table[0, 35_000 - 40 : 35_003] = table[0, 1024 - 40 : 1027]
    table[0, 35_001] += 1
    yield batch_of(table.to(device), [0], [length], [[int(table[0, length])]], depth=31)


def _bytes_moved(table: Tensor, rows: Tensor, lengths: Tensor, *rest: Tensor) -> int:
    """One pass over the tokens, which dwarf all else."""
    return int(lengths[rows >= 0].sum()) * table.element_size()


KERNEL = Kernel(
    "copy_drafts", copy_drafts, copy_drafts_reference, _example, _bytes_moved, _hard_cases
)
