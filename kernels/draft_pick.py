"""A draft step's pick: the best tokens and their scores, in target ids, and the next position.

The target draws the argmax of `logit + T * g`, with the Gumbel noise `g` of `support/noise.py`. The
noise is known before the target runs, so the drafter adds it too:

    score = logit + strength * min(T, 1) * min(top_p, 1 - 1 / top_k, 1 - sqrt(min_p)) * g

The factors damp the noise. A drafter is less sure than its target, so noise at full strength
carries it to tokens that the target would not reach, more so when the target cuts off its tail. A
greedy request gets none. A draft is only a guess, so no choice here can change an output.

Equal scores rank by lowest draft id. NaN ranks with -inf.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .support.kernel import Kernel, Shape
from .support.noise import (
    gumbel,
    gumbel_reference,
    noise_key,
    noise_key_reference,
    uniform,
    uniform_reference,
)

STRENGTH = 0.75
MAX_TOPK = 16
BLOCK = 2048
NUM_WARPS = 8
# Triton's interpreter takes time per operation, not per element, so it gets larger blocks.
_INTERPRETER_BLOCK = 32768

# The rows of SGLang's table of sampling parameters, which holds a float32 as its bits.
TEMPERATURE, TOP_P, TOP_K, MIN_P, SEED_LO, SEED_HI = map(tl.constexpr, (0, 1, 2, 3, 5, 6))

# Scores are kept finite, so that their softmax is always defined.
_LIMIT = tl.constexpr(1e30)
_NO_RANK = tl.constexpr(-0x7F800000 << 32)  # the rank of a score of -inf


def draft_pick(
    logits: Tensor,
    positions: Tensor,
    token_map: Tensor | None,
    table: Tensor,
    slots: Tensor,
    arrivals: Tensor,
    topk: int = 1,
    strength: float = STRENGTH,
    first: bool = False,
    chain: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One launch, with no host synchronisation. Each row is split across blocks.

    logits: [rows, vocab] float32, bfloat16 or float16. Rows may be padded. Never modified.
    positions: [rows] integers, raised by one in place. The draft is for the index after that.
    token_map: [vocab] int64, the target's id of each draft id. None if they are the same.
    table: [fields, slots] int32, with a column for each request slot.
    slots: [requests] integers. Each request owns `rows // requests` consecutive rows.
    arrivals: [at least rows] int32 counters of each row's finished blocks. They are zero before
        and after the call, and CUDA streams must not share them.
    first: a round's first draft. It leaves `positions` alone and is returned in draft ids.
    chain: [rows] int64 with any stride, which gets a copy of each row's best token.

    Returns the softmax of the scores at the best tokens (ones if `topk` is 1), those tokens from
    the best down, both [rows, topk], and `positions`.
    """
    rows_per_request = _check(logits, positions, token_map, table, slots, arrivals, topk, chain)
    rows, vocab = logits.shape
    probs = logits.new_empty(rows, topk, dtype=torch.float32)
    tokens = logits.new_empty(rows, topk, dtype=torch.int64)
    if rows:
        block = BLOCK if isinstance(draft_pick_kernel, triton.JITFunction) else _INTERPRETER_BLOCK
        block = min(block, triton.next_power_of_2(vocab))
        splits = triton.cdiv(vocab, block)
        draft_pick_kernel[(rows, splits)](
            probs,
            tokens,
            chain,
            logits,
            positions,
            token_map,
            table,
            slots,
            arrivals,
            tokens.new_empty(rows, splits, topk),
            probs.new_empty(rows, splits) if topk > 1 else None,
            logits.stride(0),
            table.stride(0),
            0 if chain is None else chain.stride(0),
            rows_per_request,
            strength,
            VOCAB=vocab,
            TOPK=topk,
            FIRST=first,
            SPLITS=splits,
            BLOCK=block,
            SPLIT_BLOCK=triton.next_power_of_2(splits),
            MERGE_BLOCK=triton.next_power_of_2(splits * topk),
            num_warps=NUM_WARPS,
            maxnreg=128,  # Left to itself, ptxas spills on sm_120 to stay at 48.
        )
    return probs, tokens, positions


def draft_pick_reference(
    logits: Tensor,
    positions: Tensor,
    token_map: Tensor | None,
    table: Tensor,
    slots: Tensor,
    arrivals: Tensor,
    topk: int = 1,
    strength: float = STRENGTH,
    first: bool = False,
    chain: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`draft_pick` in torch, on any device. It too is safe in a CUDA graph."""
    rows_per_request = _check(logits, positions, token_map, table, slots, arrivals, topk, chain)
    vocab = logits.shape[1]
    if not first:
        positions += 1
    fields = table[:, slots[:, None].expand(-1, rows_per_request).flatten()]
    floats = fields.view(torch.float32)
    damping = torch.minimum(floats[TOP_P.value], 1 - 1 / fields[TOP_K.value])
    damping = torch.minimum(damping, 1 - floats[MIN_P.value].sqrt())
    scales = strength * floats[TEMPERATURE.value].clamp(max=1) * damping
    seeds = fields[SEED_HI.value].long() << 32 | fields[SEED_LO.value].long() & 0xFFFFFFFF
    ids = torch.arange(vocab, device=logits.device)
    keys = noise_key_reference(seeds, positions.long() + 1)
    u = uniform_reference(keys[:, None], ids if token_map is None else token_map[:vocab])
    scores = logits.float().nan_to_num(-_LIMIT.value).clamp_(-_LIMIT.value, _LIMIT.value)
    scores += scales[:, None] * gumbel_reference(u)
    if topk == 1:
        tokens = scores.argmax(1, keepdim=True)
        probs = torch.ones_like(tokens, dtype=torch.float32)
    else:
        bits = scores.view(torch.int32)  # torch.topk leaves the order of ties open
        ranks = (torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long() << 32) - ids
        tokens = ranks.topk(topk).indices
        probs = scores.softmax(1).gather(1, tokens)
    if token_map is not None and not first:
        tokens = token_map[tokens]
    if chain is not None:
        chain.copy_(tokens[:, 0])
    return probs, tokens, positions


def _check(
    logits: Tensor,
    positions: Tensor,
    token_map: Tensor | None,
    table: Tensor,
    slots: Tensor,
    arrivals: Tensor,
    topk: int,
    chain: Tensor | None,
) -> int:
    """Assert the shapes and types that `draft_pick` documents, and return the rows per request."""
    rows, vocab = logits.shape
    assert 1 <= topk <= min(vocab, MAX_TOPK), f"cannot pick {topk} of {vocab} tokens"
    assert positions.shape == (rows,), f"positions are {positions.shape}, for {rows} rows"
    assert chain is None or chain.shape == (rows,), f"the chain does not have {rows} rows"
    assert token_map is None or len(token_map) >= vocab, f"the map lacks some of {vocab} tokens"
    assert table.dtype == arrivals.dtype == torch.int32, f"{table.dtype} and {arrivals.dtype}"
    assert len(arrivals) >= rows, f"{len(arrivals)} counters are too few for {rows} rows"
    for tensor in (logits, positions, token_map, table, slots, arrivals):
        assert tensor is None or rows == 0 or tensor.stride(-1) == 1, "a last axis is not dense"
    rows_per_request = rows // max(len(slots), 1)
    assert rows == len(slots) * rows_per_request, f"{rows} rows do not split into {len(slots)}"
    return rows_per_request


@triton.jit(do_not_specialize=["table_stride", "chain_stride"])
def draft_pick_kernel(
    probs_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    chain_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    token_map_ptr: tl.tensor,
    table_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    exp_sums_ptr: tl.tensor,
    row_stride: tl.tensor,
    table_stride: tl.tensor,
    chain_stride: tl.tensor,
    rows_per_request: tl.tensor,
    strength: tl.tensor,
    VOCAB: tl.constexpr,
    TOPK: tl.constexpr,
    FIRST: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    MERGE_BLOCK: tl.constexpr,
) -> None:
    """Each program stores its block's top-k, and a row's last program to finish merges them."""
    row, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ranks_ptr += row * SPLITS * TOPK
    ids = split * BLOCK + tl.arange(0, BLOCK)
    mask = ids < VOCAB
    scores = tl.load(logits_ptr + row * row_stride + ids, mask=mask).to(tl.float32)
    position = tl.load(positions_ptr + row) + (0 if FIRST else 1)
    fields_ptr = table_ptr + tl.load(slots_ptr + row // rows_per_request)
    scale = strength * _damped_temperature(fields_ptr, table_stride)
    if scale > 0:
        low = tl.load(fields_ptr + SEED_LO * table_stride).to(tl.uint32, bitcast=True)
        high = tl.load(fields_ptr + SEED_HI * table_stride)
        key = noise_key(high.to(tl.int64) << 32 | low.to(tl.int64), position + 1)
        targets = ids if token_map_ptr is None else tl.load(token_map_ptr + ids, mask=mask)
        scores += scale * gumbel(uniform(key, targets))
    scores = tl.where(scores > -_LIMIT, tl.minimum(scores, _LIMIT), -_LIMIT)

    ranks = tl.where(mask, _rank(scores, ids), _NO_RANK)
    for place in range(TOPK):
        best = tl.max(ranks)
        tl.store(ranks_ptr + split * TOPK + place, best)
        ranks = tl.where(ranks == best, _NO_RANK, ranks)
    if TOPK > 1:
        scores = tl.where(mask, scores, -2 * _LIMIT)
        tl.store(exp_sums_ptr + row * SPLITS + split, tl.sum(tl.exp(scores - tl.max(scores))))

    # The barrier orders the block's stores before its count, and the count publishes them.
    tl.debug_barrier()
    if tl.atomic_add(arrivals_ptr + row, 1, sem="acq_rel") == SPLITS - 1:
        tl.debug_barrier()
        tl.store(arrivals_ptr + row, 0)
        if not FIRST:
            tl.store(positions_ptr + row, position)
        if TOPK > 1:
            splits = tl.arange(0, SPLIT_BLOCK)
            maxima = _score(_load_uncached(ranks_ptr + splits * TOPK, splits < SPLITS, _NO_RANK))
            exp_sums = _load_uncached(exp_sums_ptr + row * SPLITS + splits, splits < SPLITS, 0.0)
            row_max = tl.max(maxima)
            total = tl.sum(exp_sums * tl.exp(maxima - row_max))
        entries = tl.arange(0, MERGE_BLOCK)
        candidates = _load_uncached(ranks_ptr + entries, entries < SPLITS * TOPK, _NO_RANK)
        for place in range(TOPK):
            winner = tl.max(candidates)
            candidates = tl.where(candidates == winner, _NO_RANK, candidates)
            token = _id(winner)
            if token_map_ptr is not None and not FIRST:
                token = tl.load(token_map_ptr + token)
            tl.store(tokens_ptr + row * TOPK + place, token)
            prob = tl.exp(_score(winner) - row_max) / total if TOPK > 1 else 1.0
            tl.store(probs_ptr + row * TOPK + place, prob)
            if chain_ptr is not None:
                tl.store(chain_ptr + row * chain_stride, token, mask=place == 0)


@triton.jit
def _damped_temperature(fields_ptr: tl.tensor, stride: tl.tensor) -> tl.tensor:
    temperature = tl.load(fields_ptr + TEMPERATURE * stride).to(tl.float32, bitcast=True)
    top_p = tl.load(fields_ptr + TOP_P * stride).to(tl.float32, bitcast=True)
    top_k = tl.load(fields_ptr + TOP_K * stride).to(tl.float32)
    min_p = tl.load(fields_ptr + MIN_P * stride).to(tl.float32, bitcast=True)
    damping = tl.minimum(tl.minimum(top_p, (top_k - 1) / top_k), 1 - tl.sqrt(min_p))
    return tl.minimum(temperature, 1.0) * damping


@triton.jit
def _load_uncached(ptrs: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Load what other programs wrote. It bypasses the L1 cache, which could be stale."""
    return tl.load(ptrs, mask=mask, other=other, cache_modifier=".cg")


@triton.jit
def _rank(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """A sort key: score and id packed in one int64, which is larger for a better token."""
    bits = scores.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << 32) - ids


@triton.jit
def _id(ranks: tl.tensor) -> tl.tensor:
    return -ranks & 0x7FFFFFFF


@triton.jit
def _score(ranks: tl.tensor) -> tl.tensor:
    signed = ((ranks + _id(ranks)) >> 32).to(tl.int32)
    magnitude = tl.abs(signed).to(tl.float32, bitcast=True)
    return tl.where(signed < 0, -magnitude, magnitude)


def sampling_table(seeds: Tensor, temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> Tensor:
    """A table like SGLang's, with a slot for each seed. A setting is a scalar or per slot."""
    table = torch.zeros(SEED_HI.value + 1, len(seeds), dtype=torch.int32)
    floats = table.view(torch.float32)
    floats[TEMPERATURE.value], floats[TOP_P.value] = temperature, top_p
    table[TOP_K.value], floats[MIN_P.value] = top_k, min_p
    table[SEED_LO.value], table[SEED_HI.value] = seeds.int(), (seeds >> 32).int()
    return table


def _example(shape: Shape, requests: int, device: torch.device) -> tuple[Any, ...]:
    """A step of a chain at temperature 0.6 and top-p 0.95. SGLang's logits are float32."""
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(requests, shape.draft_vocabulary, generator=generator)
    positions = torch.randint(8192, (requests,), generator=generator)
    token_map = None
    if shape.draft_vocabulary < shape.vocabulary:
        token_map = torch.randperm(shape.vocabulary, generator=generator)[: shape.draft_vocabulary]
    seeds = torch.randint(1 << 62, (requests,), generator=generator)
    table = sampling_table(seeds, 0.6, 1 << 30, 0.95, 0.0)
    slots = torch.randperm(requests, generator=generator)
    tensors = (logits, positions, token_map, table, slots, torch.zeros(requests, dtype=torch.int32))
    return tuple(tensor if tensor is None else tensor.to(device) for tensor in tensors)


def _hard_cases(shape: Shape, device: torch.device) -> Iterator[tuple]:
    """The first and the later steps of a chain, and of a tree."""
    chain = torch.zeros(2, 3, dtype=torch.int64, device=device)[:, 1]
    tree = min(4, shape.draft_vocabulary)
    steps = [(1, True, None), (1, False, chain), (tree, True, None), (tree, False, None)]
    for topk, first, column in steps:
        yield (*_example(shape, 2, device), topk, STRENGTH, first, column)


def _bytes_moved(logits: Tensor, positions: Tensor, token_map: Tensor | None, *_: Any) -> int:
    """Rows share one copy of the map. The blocks' top-k, about a thousandth, are left out."""
    return logits.nbytes + 2 * positions.nbytes + (0 if token_map is None else token_map.nbytes)


KERNEL = Kernel("draft_pick", draft_pick, draft_pick_reference, _example, _bytes_moved, _hard_cases)
