"""Acceptance: from each root, follow the child that holds the target's token while there is one.

SGLang's greedy walk gives the same, in four launches: two fills, the walk and an addition.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import sample
from .support.kernel import Kernel, Shape

_BLOCK = tl.constexpr(32)
_EXAMPLE_WIDTH = 4  # the default depth of 3, and the root


def accept(
    tokens: Tensor, drafts: Tensor, rows: Tensor, children: Tensor, siblings: Tensor, depth: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Walk every request's tree in one launch. Node 0 is the root.

    tokens: [requests * width], the target's token after each node, by row.
    drafts, rows: [requests, width], each node's token and its row.
    children, siblings: [requests, width], each node's first child and next sibling, or -1.
    depth: the most nodes that a path may hold, the root included.

    Returns, as int32: `tokens`, each path's length, and its [requests, depth] rows padded with -1.
    """
    tree = (drafts, rows, children, siblings)
    requests, width = drafts.shape
    assert all(table.shape == drafts.shape for table in tree), [table.shape for table in tree]
    assert tokens.shape == (requests * width,), f"{tokens.shape} tokens for {drafts.shape} nodes"
    assert all(each.is_contiguous() for each in (tokens, *tree)), "arguments must be contiguous"
    sizes = ((requests * width,), (requests,), (requests, depth))
    int32_tokens, lengths, paths = (tokens.new_empty(size, dtype=torch.int32) for size in sizes)
    if requests:
        accept_kernel[(requests,)](
            tokens, *tree, width, depth, int32_tokens, lengths, paths, num_warps=1
        )
    return int32_tokens, lengths, paths


def accept_reference(
    tokens: Tensor, drafts: Tensor, rows: Tensor, children: Tensor, siblings: Tensor, depth: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`accept` in torch. All requests step together, and a finished one stays at node -1."""

    def at(table: Tensor, nodes: Tensor) -> Tensor:
        return torch.where(nodes < 0, -1, table.gather(1, nodes.clamp(min=0)))

    nodes = torch.zeros_like(rows[:, :1])
    steps = [at(rows, nodes)]
    for _ in range(depth - 1):
        wanted, nodes = at(tokens[rows], nodes), at(children, nodes)
        for _ in range(drafts.shape[1] - 1):
            nodes = torch.where(at(drafts, nodes) == wanted, nodes, at(siblings, nodes))
        steps.append(at(rows, nodes))
    paths = torch.cat(steps, 1)
    return tokens.int(), (paths >= 0).sum(1).int(), paths.int()


# Nothing is specialised, so one binary serves every depth and every slice of a buffer.
@triton.jit(do_not_specialize=range(10))
def accept_kernel(
    tokens_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    children_ptr: tl.tensor,
    siblings_ptr: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    int32_tokens_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    paths_ptr: tl.tensor,
) -> None:
    request = tl.program_id(0)
    root, path_ptr = request * width, paths_ptr + request * depth
    # Triton 3.6's interpreter fails on a run-time `range` under NumPy 2.5, so the loops use while.
    start = tl.full((), 0, tl.int32)
    while start < width:
        nodes = start + tl.arange(0, _BLOCK)
        tokens = tl.load(tokens_ptr + root + nodes, mask=nodes < width)
        tl.store(int32_tokens_ptr + root + nodes, tokens, mask=nodes < width)
        start += _BLOCK

    row, child = tl.load(rows_ptr + root), tl.load(children_ptr + root)
    tl.store(path_ptr, row)
    length = tl.full((), 1, tl.int32)
    while (child >= 0) & (length < depth):
        if tl.load(drafts_ptr + root + child) == tl.load(tokens_ptr + row):
            row = tl.load(rows_ptr + root + child)
            tl.store(path_ptr + length, row)
            length += 1
            child = tl.load(children_ptr + root + child)
        else:
            child = tl.load(siblings_ptr + root + child)
    tl.store(lengths_ptr + request, length)
    while length < depth:
        tl.store(path_ptr + length, -1)
        length += 1


def _example(shape: Shape, batch: int, device: torch.device) -> tuple:
    """Chains that draft the target's likeliest token."""
    draw = sample.example(shape, batch, device, _EXAMPLE_WIDTH)
    drafts = draw[0].argmax(1).view(batch, -1).roll(1, 1)
    rows = torch.arange(drafts.numel(), device=device).view(batch, -1)
    children = torch.tensor([[*range(1, _EXAMPLE_WIDTH), -1]] * batch, device=device)
    return draw, (drafts, rows, children, torch.full_like(rows, -1), _EXAMPLE_WIDTH)


def _hard_cases(shape: Shape, device: torch.device) -> Iterator[tuple]:
    """A tree in which the path takes the root's second child, and stops below it."""
    logits = sample.example_logits(4, shape.vocabulary, device)
    first = int(logits[0].argmax())
    tables = (
        [0, first + 1, first, shape.vocabulary],
        [0, 1, 2, 3],
        [1, -1, 3, -1],
        [-1, 2, -1, -1],
    )
    tree = (torch.tensor([table], device=device) for table in tables)
    yield sample.example_arguments(logits, [(1.0, 1, 1.0, 0.0)]), (*tree, 3)


# A sampled verify is `sample`, then `accept`. Between them, a server broadcasts rank 0's tokens.
VERIFY = Kernel(
    "verify",
    lambda draw, tree: accept(sample.sample(*draw), *tree),
    lambda draw, tree: accept_reference(sample.sample_reference(*draw), *tree),
    _example,
    lambda draw, tree: sample.bytes_moved(*draw),
    _hard_cases,
)
