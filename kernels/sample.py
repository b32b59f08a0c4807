"""Exact sampling by one draw per position: the rule, and the launcher of its kernels.

A row's token is the argmax of `logit / T + g` over the support, where `g` is the Gumbel noise of
`support/noise.py`. It depends on nothing else in the batch.

Tokens rank by logit, and equal logits by lowest id. The top token is always in the support. Any
other is in it if, on the full distribution at temperature T,

- fewer than `top_k` tokens rank above it,
- the mass ranking above it is below `top_p`, or `top_p >= 1`, and
- its probability is at least `min_p` times the largest.

A row gives `torch.argmax` if `top_k` is 1, T is 0, or its maximum is not finite: the first NaN,
else the first +inf, and token 0 when everything is masked.

The support is a prefix of the ranking. So the winner among all tokens stands if it is in the
support, and if it is not, only tokens that rank above it can be. Most rows never find the cut-off.
`support/sample_stages.py` has the Triton kernels, and `support/sample_torch.py` the reference.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from .support.kernel import Kernel, Shape
from .support.sample_stages import draw_kernel, scan_kernel, settle_kernel
from .support.sample_tiles import MAX_VOCABULARY, TILE
from .support.sample_torch import check_arguments, sample_reference

# Tiles per program of the first two stages, then tiles loaded at once by the second and the third.
# None depends on the batch, so neither does the order of any sum.
_BLOCKS = (4, 1, 4)
# Triton's interpreter takes time per operation, not per element, so it gets larger blocks.
_INTERPRETER_BLOCKS = (64, 32, 32)
# The tile count is padded to this, so that one binary serves every vocabulary up to 262,144.
_MIN_TILES = 256

NO_TOP_K = 1 << 30  # as SGLang spells it


def sample(
    logits: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    seeds: Tensor,
    positions: Tensor,
    offset: int = 0,
) -> Tensor:
    """Draw one token per row in three launches, with no host synchronisation and no kept state.

    logits: [rows, vocab] float32, bfloat16 or float16. Rows may be padded. Never modified.
    temperatures, top_ps, min_ps: [requests] float32.
    top_ks: [requests] int32.
    seeds: [requests] int64. Each request owns `rows // requests` consecutive rows.
    positions: [rows] int64. With `offset` added, the absolute index of the token drawn.

    Returns [rows] int64 token ids.
    """
    parameters = (temperatures, top_ks, top_ps, min_ps, seeds, positions)
    rows_per_request = check_arguments(logits, *parameters)
    assert all(p.is_contiguous() for p in parameters), "parameters must be contiguous"
    rows, vocab = logits.shape
    assert vocab <= MAX_VOCABULARY.value, f"{vocab} tokens are more than {MAX_VOCABULARY.value}"
    tokens = logits.new_empty(rows, dtype=torch.int64)
    if not rows:
        return tokens

    used = -(-vocab // TILE.value)
    tiles = 1 << (used - 1).bit_length()
    if isinstance(scan_kernel, triton.JITFunction):
        tiles, (span, draw_width, settle_width) = max(tiles, _MIN_TILES), _BLOCKS
    else:
        span, draw_width, settle_width = (min(size, tiles) for size in _INTERPRETER_BLOCKS)
    grid = (rows, -(-used // span))
    tops = logits.new_empty((rows, tiles), dtype=torch.int64)
    masses = logits.new_empty((rows, tiles), dtype=torch.float32)
    draws = logits.new_empty((rows, 2, tiles // span), dtype=torch.int64)

    shared = (logits, logits.stride(0), vocab, tops, masses, rows_per_request)
    scan_kernel[grid](*shared, temperatures, tiles, span, num_warps=4)
    draw_kernel[grid](*shared, *parameters, offset, draws, tiles, span, draw_width, num_warps=2)
    settle_kernel[(rows,)](
        *shared, *parameters, offset, draws, tokens, tiles, span, settle_width, num_warps=16
    )
    return tokens


def example_logits(rows: int, vocab: int, device: torch.device) -> Tensor:
    """Float32, as SGLang gives them. Probability falls as rank ** -s, for an s from 1 to 2.

    Ranks are shuffled over the ids. At most 64 rows differ, which keeps large batches cheap.
    """
    generator = torch.Generator().manual_seed(0)
    distinct = min(rows, 64)
    ranks = torch.stack([torch.randperm(vocab, generator=generator) for _ in range(distinct)]) + 1
    logits = -(1 + torch.rand(distinct, 1, generator=generator)) * ranks.log()
    return logits.to(device)[torch.arange(rows, device=device) % distinct]


def example_arguments(logits: Tensor, settings: list[tuple[float, int, float, float]]) -> tuple:
    """The arguments of `sample`, given each request's temperature, top-k, top-p and min-p."""
    types = (torch.float32, torch.int32, torch.float32, torch.float32)
    columns = zip(zip(*settings, strict=True), types, strict=True)
    return (
        logits,
        *(torch.tensor(column, dtype=dtype, device=logits.device) for column, dtype in columns),
        torch.arange(len(settings), device=logits.device),
        torch.arange(len(logits), device=logits.device) + 100,
    )


def example(shape: Shape, batch: int, device: torch.device, rows_per_request: int = 1) -> tuple:
    logits = example_logits(batch * rows_per_request, shape.vocabulary, device)
    return example_arguments(logits, [(0.6, NO_TOP_K, 0.95, 0.0)] * batch)


def _hard_cases(shape: Shape, device: torch.device) -> Iterator[tuple]:
    """Every branch: top-k, top-p, min-p, rejected winners, ties, masks and NaN."""
    settings = [
        (1.0, NO_TOP_K, 1.0, 0.0),
        (1.0, 1, 1.0, 0.0),
        (3.0, 300, 1.0, 0.0),
        (2.0, NO_TOP_K, 0.2, 0.0),
        (1.5, 20, 0.7, 0.02),
        (1.0, NO_TOP_K, 0.3, 0.0),
        (1.0, NO_TOP_K, 0.9, 0.0),
        (1.0, NO_TOP_K, 0.9, 0.0),
    ]
    logits = example_logits(len(settings), shape.vocabulary, device)
    logits[4, : shape.vocabulary // 2] = -math.inf
    logits[5], logits[6], logits[7, -1] = 0, -math.inf, math.nan
    for dtype in dict.fromkeys((torch.float32, shape.dtype)):
        yield (*example_arguments(logits.to(dtype), settings), 1)


def bytes_moved(logits: Tensor, *_: Any) -> int:
    """One pass over the logits: the least that any sampler moves."""
    return logits.numel() * logits.element_size()


KERNEL = Kernel("sample", sample, sample_reference, example, bytes_moved, _hard_cases)
