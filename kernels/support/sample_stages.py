"""The sampler's three kernels. Only the first is sure to read a whole row.

1. `scan_kernel` reduces each tile to two numbers: its top rank and its softmax mass.
2. `draw_kernel` rules out the tiles that those numbers put outside the support, and draws among the
   rest. Both split a row over programs of SPAN tiles.
3. `settle_kernel` checks a row's winner against top-k and top-p, and draws again until one passes.

A token's weight is exp((logit - peak) / T), where the peak is its row's largest logit.

tops: [rows, TILES] int64.
masses: [rows, TILES] float32, the sum of a tile's weights as if its own top were the peak.
draws: [rows, 2, TILES // SPAN] int64: each program's best score, and the top rank it ruled out.
"""

import math

import triton
import triton.language as tl

from .noise import noise_key
from .sample_tiles import (
    INF,
    LOWEST,
    MAX_VOCABULARY,
    TILE,
    are_outside,
    draw,
    load_tiles,
    order,
    rank,
    token_of,
    value_of,
)
from .sample_torch import MAX_TEMPERATURE

_MAX_TEMPERATURE = tl.constexpr(MAX_TEMPERATURE)
# The noise spans less than 47, so a token below this weight cannot beat the top one.
_MIN_WEIGHT = tl.constexpr(1e-21)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NAN_ORDER = tl.constexpr(0x7FFFFFFF)

# A new depth, or a parameter that is a slice, must not compile anything while requests wait.
_UNSPECIALISED = [
    *("rows_per_request", "temperatures_ptr", "top_ks_ptr", "top_ps_ptr", "min_ps_ptr"),
    *("seeds_ptr", "positions_ptr", "offset"),
]


@triton.jit(do_not_specialize=_UNSPECIALISED)
def scan_kernel(
    logits_ptr: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    tops_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    rows_per_request: tl.tensor,
    temperatures_ptr: tl.tensor,
    TILES: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(temperatures_ptr + tl.program_id(0) // rows_per_request)
    scale = 1 / tl.minimum(tl.maximum(temperature, 1e-37), _MAX_TEMPERATURE) * _LOG2_E
    tiles = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    logits, ids = load_tiles(logits_ptr + row * row_stride, vocab, tiles)

    # These lines run on every logit, so they have no division and no test for NaN.
    peaks = tl.max(logits, 1)
    columns = tl.min(tl.where(logits == peaks[:, None], tl.arange(0, TILE)[None, :], TILE), 1)
    tops = rank(order(peaks), tiles * TILE + columns)
    peaks = tl.where(peaks == -INF, 0.0, peaks)
    masses = tl.sum(tl.exp2((logits - peaks[:, None]) * scale), 1)
    if tl.max((masses != masses).to(tl.int32)) > 0:
        first_nans = tl.min(tl.where(logits != logits, ids, MAX_VOCABULARY), 1)
        nan_ranks = rank(tl.full((SPAN,), _NAN_ORDER, tl.int32), first_nans)
        tops = tl.where(first_nans < MAX_VOCABULARY, nan_ranks, tops)
    tl.store(tops_ptr + row * TILES + tiles, tops)
    tl.store(masses_ptr + row * TILES + tiles, masses)


@triton.jit
def _load_tops(tops_ptr: tl.tensor, vocab: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    return tl.load(tops_ptr + tiles, mask=tiles * TILE < vocab, other=LOWEST)


@triton.jit
def _load_settings(
    request: tl.tensor,
    temperatures_ptr: tl.tensor,
    top_ks_ptr: tl.tensor,
    top_ps_ptr: tl.tensor,
    min_ps_ptr: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return (
        tl.minimum(tl.load(temperatures_ptr + request), _MAX_TEMPERATURE),
        tl.load(top_ks_ptr + request),
        tl.load(top_ps_ptr + request),
        tl.maximum(tl.minimum(tl.load(min_ps_ptr + request), 1.0), _MIN_WEIGHT),
    )


@triton.jit
def _is_sampled(peak: tl.tensor, temperature: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    return (top_k > 1) & (temperature > 0) & (tl.abs(peak) < INF)


@triton.jit
def _tile_masses(
    masses_ptr: tl.tensor,
    tops: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    top_p: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of each tile's top and of each whole tile, and the weight that top-p allows."""
    weights = tl.exp((value_of(tops) - peak) / temperature)
    tiles = tl.arange(0, tops.shape[0])
    masses = weights * tl.load(masses_ptr + tiles, mask=tops > LOWEST, other=0.0)
    return weights, masses, tl.where(top_p < 1, top_p * tl.sum(masses), INF)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def draw_kernel(
    logits_ptr: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    tops_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    rows_per_request: tl.tensor,
    temperatures_ptr: tl.tensor,
    top_ks_ptr: tl.tensor,
    top_ps_ptr: tl.tensor,
    min_ps_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    offset: tl.tensor,
    draws_ptr: tl.tensor,
    TILES: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, request = tl.program_id(0).to(tl.int64), tl.program_id(0) // rows_per_request
    temperature, top_k, top_p, min_p = _load_settings(
        request, temperatures_ptr, top_ks_ptr, top_ps_ptr, min_ps_ptr
    )
    tops = _load_tops(tops_ptr + row * TILES, vocab, tl.arange(0, TILES))
    top = tl.max(tops)
    peak = value_of(top)
    if _is_sampled(peak, temperature, top_k):
        weights, masses, budget = _tile_masses(
            masses_ptr + row * TILES, tops, peak, temperature, top_p
        )
        # Tiles go to programs round-robin, because likely tokens crowd into the low ids.
        tiles = tl.program_id(1) + tl.arange(0, SPAN) * tl.num_programs(1)
        own = _load_tops(tops_ptr + row * TILES, vocab, tiles)
        own_weights = tl.exp((value_of(own) - peak) / temperature)

        # A lower bound on the mass that a tile with a higher top holds above the top of one of this
        # program's tiles: its own top, or all its mass less the most that could lie below.
        higher = tops[None, :] > own[:, None]
        mass_above = tl.maximum(weights[None, :], masses[None, :] - own_weights[:, None] * TILE)
        count, mass = tl.sum(higher.to(tl.int32), 1), tl.sum(tl.where(higher, mass_above, 0.0), 1)
        live = (own == top) | ((count < top_k) & (mass < budget) & (own_weights >= min_p))
        outside = tl.max(tl.where(live, LOWEST, own))

        best = tl.full((), LOWEST, tl.int64)
        if tl.max(live.to(tl.int32)) > 0:
            key = noise_key(tl.load(seeds_ptr + request), tl.load(positions_ptr + row) + offset)
            row_ptr = logits_ptr + row * row_stride
            best = draw(row_ptr, vocab, tiles, live, outside, top, temperature, min_p, key, WIDTH)
        draws_ptr += row * 2 * (TILES // SPAN) + tl.program_id(1)
        tl.store(draws_ptr, best)
        tl.store(draws_ptr + TILES // SPAN, outside)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def settle_kernel(
    logits_ptr: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    tops_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    rows_per_request: tl.tensor,
    temperatures_ptr: tl.tensor,
    top_ks_ptr: tl.tensor,
    top_ps_ptr: tl.tensor,
    min_ps_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    offset: tl.tensor,
    draws_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    TILES: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, request = tl.program_id(0).to(tl.int64), tl.program_id(0) // rows_per_request
    row_ptr = logits_ptr + row * row_stride
    temperature, top_k, top_p, min_p = _load_settings(
        request, temperatures_ptr, top_ks_ptr, top_ps_ptr, min_ps_ptr
    )
    tiles = tl.arange(0, TILES)
    tops = _load_tops(tops_ptr + row * TILES, vocab, tiles)
    top = tl.max(tops)
    peak, winner = value_of(top), top
    if _is_sampled(peak, temperature, top_k):
        programs = tl.arange(0, TILES // SPAN)
        draws = draws_ptr + row * 2 * (TILES // SPAN) + programs
        ran = programs * SPAN * TILE < vocab
        winner = _rank_of_winner(row_ptr, tl.max(tl.load(draws, mask=ran, other=LOWEST)))
        if (winner < top) & ((top_k < vocab) | (top_p < 1)):
            budget = _tile_masses(masses_ptr + row * TILES, tops, peak, temperature, top_p)[2]
            key = noise_key(tl.load(seeds_ptr + request), tl.load(positions_ptr + row) + offset)
            # Ranks from `inside` up pass top-k and top-p. Ranks from `outside` down cannot win.
            inside = top
            outside = tl.max(tl.load(draws + TILES // SPAN, mask=ran, other=LOWEST))
            while winner < inside:
                if winner > outside:
                    # Rejection alone could take an iteration per token, on logits biased against
                    # the noise. Bisecting as well caps the iterations at the bits of a rank.
                    middle = winner + (inside - winner + 1) // 2
                    fails, both_fail = are_outside(
                        row_ptr,
                        vocab,
                        tops,
                        winner,
                        middle,
                        peak,
                        temperature,
                        top_k,
                        budget,
                        WIDTH,
                    )
                    outside = tl.where(both_fail, tl.minimum(middle, inside - 1), winner)
                    inside = tl.where(fails, tl.where(both_fail, inside, middle), winner)
                if winner < inside:
                    live = tops > outside
                    best = draw(
                        row_ptr, vocab, tiles, live, outside, top, temperature, min_p, key, WIDTH
                    )
                    winner = _rank_of_winner(row_ptr, best)
    tl.store(tokens_ptr + row, token_of(winner))


@triton.jit
def _rank_of_winner(row_ptr: tl.tensor, best: tl.tensor) -> tl.tensor:
    """From a token's rank by score to its rank by logit."""
    token = token_of(best)
    return rank(order(tl.load(row_ptr + token).to(tl.float32)), token)
