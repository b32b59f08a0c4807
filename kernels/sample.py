"""Exact sampling by one draw per position: the fused kernel, its launcher and its reference.

A row's token is the argmax of `logit / T + g` over the support, where `g` is the Gumbel noise of
`noise.py`. It depends on nothing else in the batch.

Tokens rank by logit, and equal logits by lowest id. The top token is always in the support. Any
other is in it if, on the full distribution at temperature T,

- fewer than `top_k` tokens rank above it,
- the mass ranking above it is below `top_p`, or `top_p >= 1`, and
- its probability is at least `min_p` times the largest.

A row gives `torch.argmax` if `top_k` is 1, T is 0, or its maximum is not finite: the first NaN,
else the first +inf, and token 0 when everything is masked.

The support is a prefix of the ranking. So the winner among all tokens stands if it is in the
support, and if it is not, only tokens that rank above it can be. Most rows never find the cut-off.
"""

import math
from bisect import bisect_left

import torch
import triton
import triton.language as tl
from torch import Tensor

from .noise import (
    gumbel,
    gumbel_reference,
    noise_key,
    noise_key_reference,
    uniform,
    uniform_reference,
)

BLOCK = 2048
NUM_WARPS = 16
# The interpreter pays per operation, not per element.
_INTERPRETER_BLOCK = 32768

# An infinite temperature would turn a masked logit into NaN.
_MAX_TEMPERATURE = tl.constexpr(1e30)
_INF = tl.constexpr(math.inf)


def sample(
    logits: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    seeds: Tensor,
    positions: Tensor,
) -> Tensor:
    """Draw one token per row in one launch, with no host synchronisation.

    logits: [rows, vocab] float32, bfloat16 or float16. Rows may be padded. Never modified.
    temperatures, top_ps, min_ps: [requests] float32.
    top_ks: [requests] int32.
    seeds: [requests] int64. Each request owns `rows // requests` consecutive rows.
    positions: [rows] int64, the absolute index of the token drawn.

    Returns [rows] int64 token ids.
    """
    parameters = (temperatures, top_ks, top_ps, min_ps, seeds, positions)
    rows_per_request = _check(logits, *parameters)
    assert all(p.is_contiguous() for p in parameters), "parameters must be contiguous"
    rows, vocab = logits.shape
    tokens = torch.empty(rows, dtype=torch.int64, device=logits.device)
    if rows:
        block = BLOCK if isinstance(sample_kernel, triton.JITFunction) else _INTERPRETER_BLOCK
        sample_kernel[(rows,)](
            tokens,
            logits,
            *parameters,
            logits.stride(0),
            rows_per_request,
            VOCAB=vocab,
            BLOCK=min(block, triton.next_power_of_2(vocab)),
            num_warps=NUM_WARPS,
        )
    return tokens


@torch.no_grad()
def sample_reference(
    logits: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    seeds: Tensor,
    positions: Tensor,
) -> Tensor:
    """`sample` in torch, on any device.

    It works row by row, which keeps a row in the CPU's cache and lets each drop the tokens that
    cannot win. On a GPU that means several synchronisations per row.
    """
    rows_per_request = _check(logits, temperatures, top_ks, top_ps, min_ps, seeds, positions)
    keys = noise_key_reference(seeds.repeat_interleave(rows_per_request), positions)
    settings = list(zip(*(p.tolist() for p in (temperatures, top_ks, top_ps, min_ps)), strict=True))
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    for row, key in enumerate(keys):
        tokens[row] = _sample_row(logits[row].float(), key, *settings[row // rows_per_request])
    return tokens


def _sample_row(
    logits: Tensor, key: Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> Tensor:
    peak, top = logits.max(0)
    if top_k <= 1 or temperature <= 0 or not math.isfinite(peak):
        return top
    vocab = len(logits)
    scaled = (logits - peak).div_(min(temperature, _MAX_TEMPERATURE.value))
    weights = (scaled * math.log2(math.e)).exp2_()  # torch's exp is slow on CPU where it underflows
    budget = (top_p * weights.sum()).item() if top_p < 1 else math.inf

    def is_outside(token: int) -> bool:
        above = torch.empty_like(logits)
        torch.ge(logits[:token], logits[token], out=above[:token])
        torch.gt(logits[token:], logits[token], out=above[token:])
        count, mass = above.sum().item(), above.mul_(weights).sum().item()
        return count > 0 and (count >= top_k or mass >= budget or weights[token].item() < min_p)

    # The top token is in the support, so the winner has to match its score. As g <= -log(u), that
    # takes u <= weight * exp(-g[top]). Few tokens pass, and only they pay for the logarithms.
    u = uniform_reference(key, torch.arange(vocab, device=key.device))
    reach = 1.001 * math.exp(-gumbel_reference(u[top]))  # with a margin for rounding
    ids = (u <= weights * reach).nonzero()[:, 0]
    scores = scaled[ids] + gumbel_reference(u[ids])

    winner = ids[scores.argmax()]
    if not is_outside(int(winner)):
        return winner
    ranking = logits[ids].argsort(descending=True, stable=True)
    ids, scores = ids[ranking], scores[ranking]
    return ids[scores[: bisect_left(ids.tolist(), True, key=is_outside)].argmax()]


def _check(
    logits: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    seeds: Tensor,
    positions: Tensor,
) -> int:
    """Assert the shapes and types that `sample` documents, and return the rows per request."""
    assert logits.ndim == 2 and logits.shape[1] > 0, f"logits are {logits.shape}, not [rows, vocab]"
    assert logits.dtype in (torch.float32, torch.bfloat16, torch.float16), logits.dtype
    rows, requests = len(logits), len(seeds)
    assert rows == 0 or logits.stride(1) == 1, f"logits have strides {logits.stride()}, not (n, 1)"
    rows_per_request = rows // max(requests, 1)
    assert rows == requests * rows_per_request, f"{rows} rows do not split into {requests} requests"
    for name, tensor, length, dtype in (
        ("temperatures", temperatures, requests, torch.float32),
        ("top_ks", top_ks, requests, torch.int32),
        ("top_ps", top_ps, requests, torch.float32),
        ("min_ps", min_ps, requests, torch.float32),
        ("seeds", seeds, requests, torch.int64),
        ("positions", positions, rows, torch.int64),
    ):
        found = (tuple(tensor.shape), tensor.dtype, tensor.device)
        expected = ((length,), dtype, logits.device)
        assert found == expected, f"{name}: found {found}, expected {expected}"
    return rows_per_request


@triton.jit
def sample_kernel(
    tokens_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    top_ks_ptr: tl.tensor,
    top_ps_ptr: tl.tensor,
    min_ps_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    row_stride: tl.tensor,
    rows_per_request: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row: one pass if it is greedy, two if untruncated, and usually three."""
    row = tl.program_id(0).to(tl.int64)
    request = row // rows_per_request
    row_ptr = logits_ptr + row * row_stride
    temperature = tl.minimum(tl.load(temperatures_ptr + request), _MAX_TEMPERATURE)
    top_k = tl.load(top_ks_ptr + request)
    top_p = tl.load(top_ps_ptr + request)
    min_p = tl.minimum(tl.load(min_ps_ptr + request), 1.0)
    key = noise_key(tl.load(seeds_ptr + request), tl.load(positions_ptr + row))

    peak, token = _argmax(row_ptr, VOCAB, BLOCK)
    if (top_k > 1) & (temperature > 0) & (tl.abs(peak) < _INF):
        # Ranks from `inside` up pass top-k and top-p. Ranks from `outside` down cannot win.
        inside = _rank(peak, token, VOCAB)
        outside = _rank(tl.full((), -_INF, tl.float32), 0, VOCAB)
        searching = tl.full((), True, tl.int1)
        while searching:
            token = _draw(row_ptr, peak, temperature, min_p, key, outside, VOCAB, BLOCK)
            winner = _rank(tl.load(row_ptr + token).to(tl.float32), token, VOCAB)
            searching = (outside < winner) & (winner < inside) & ((top_k < VOCAB) | (top_p < 1))
            if searching:
                # Rejecting winners alone could take VOCAB rounds, on logits biased against the
                # noise. Halving the interval as well caps the rounds at 32 + log2(VOCAB).
                middle = winner + (inside - winner + 1) // 2
                searching, middle_fails = _are_outside(
                    row_ptr, peak, temperature, top_k, top_p, winner, middle, VOCAB, BLOCK
                )
                inside = tl.where(middle_fails, inside, middle)
                outside = tl.where(middle_fails, tl.minimum(middle, inside - 1), winner)
    tl.store(tokens_ptr + row, token)


@triton.jit
def _load(row_ptr: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    mask = ids < VOCAB
    return tl.where(mask, tl.load(row_ptr + ids, mask=mask).to(tl.float32), -_INF)


@triton.jit
def _rank(logits: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """An int64 that is larger for a token that ranks higher. Both zeros count as one logit."""
    bits = logits.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) * VOCAB - ids


@triton.jit
def _best(values: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and the lowest id that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, VOCAB - 1))


@triton.jit
def _argmax(
    row_ptr: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit and `torch.argmax`. A NaN beats everything, and is reported as +inf."""
    best = tl.full((BLOCK,), -_INF, tl.float32)
    best_ids = tl.zeros((BLOCK,), tl.int32)
    nan_ids = tl.full((BLOCK,), VOCAB, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = _load(row_ptr, ids, VOCAB)
        nan_ids = tl.where(logits != logits, tl.minimum(nan_ids, ids), nan_ids)
        best_ids = tl.where(logits > best, ids, best_ids)
        best = tl.where(logits > best, logits, best)
    peak, token = _best(best, best_ids, VOCAB)
    first_nan = tl.min(nan_ids)
    return tl.where(first_nan < VOCAB, _INF, peak), tl.where(first_nan < VOCAB, first_nan, token)


@triton.jit
def _draw(
    row_ptr: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    outside: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The winner among the tokens that pass min-p and rank above `outside`."""
    best = tl.full((BLOCK,), -_INF, tl.float32)
    best_ids = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = _load(row_ptr, ids, VOCAB)
        scaled = (logits - peak) / temperature
        scores = scaled + gumbel(uniform(key, ids))
        leads = (scores > best) & (_rank(logits, ids, VOCAB) > outside) & (tl.exp(scaled) >= min_p)
        best_ids = tl.where(leads, ids, best_ids)
        best = tl.where(leads, scores, best)
    return _best(best, best_ids, VOCAB)[1]


@triton.jit
def _are_outside(
    row_ptr: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether each of two ranks fails top-k or top-p.

    The order of summation is fixed, so a higher rank never has more mass above it.
    """
    total = tl.zeros((BLOCK,), tl.float32)
    first_mass, second_mass = total, total
    first_count = tl.zeros((BLOCK,), tl.int32)
    second_count = first_count
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = _load(row_ptr, ids, VOCAB)
        weights = tl.exp((logits - peak) / temperature)
        ranks = _rank(logits, ids, VOCAB)
        total += weights
        first_mass += tl.where(ranks > first, weights, 0.0)
        first_count += (ranks > first).to(tl.int32)
        second_mass += tl.where(ranks > second, weights, 0.0)
        second_count += (ranks > second).to(tl.int32)
    budget = tl.where(top_p < 1, top_p * tl.sum(total), _INF)
    return (
        (tl.sum(first_count) >= top_k) | (tl.sum(first_mass) >= budget),
        (tl.sum(second_count) >= top_k) | (tl.sum(second_mass) >= budget),
    )
