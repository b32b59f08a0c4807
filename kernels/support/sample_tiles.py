"""What the sampler's stages share: ranks, and passes that read only some tiles of a row.

A tile is 1,024 consecutive tokens. A rank is a sort key that packs a value and a token id in one
int64: it is larger for a larger value, and among equal values for a lower id.
"""

import math

import triton
import triton.language as tl

from .noise import gumbel, uniform

TILE = tl.constexpr(1024)
_ID_BITS = tl.constexpr(20)
MAX_VOCABULARY = tl.constexpr(1 << _ID_BITS.value)
LAST_ID = tl.constexpr(MAX_VOCABULARY.value - 1)
INF = tl.constexpr(math.inf)
# The rank of -inf at the last id, which is below any other.
LOWEST = tl.constexpr(-0x7F800000 * MAX_VOCABULARY.value)


@triton.jit
def order(values: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float does. Both zeros count as one value."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def rank(orders: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return orders.to(tl.int64) * MAX_VOCABULARY + (-ids + LAST_ID)


@triton.jit
def token_of(ranks: tl.tensor) -> tl.tensor:
    return (ranks.to(tl.int32) & LAST_ID) ^ LAST_ID


@triton.jit
def value_of(ranks: tl.tensor) -> tl.tensor:
    orders = (ranks >> _ID_BITS).to(tl.int32)
    magnitude = tl.abs(orders).to(tl.float32, bitcast=True)
    return tl.where(orders < 0, -magnitude, magnitude)


@triton.jit
def load_tiles(
    row_ptr: tl.tensor, vocab: tl.tensor, tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """[len(tiles), TILE] float32 logits and their ids. Past the vocabulary, logits are -inf."""
    ids = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    mask = ids < vocab
    return tl.where(mask, tl.load(row_ptr + ids, mask=mask).to(tl.float32), -INF), ids


@triton.jit
def _compact(live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each live tile's index among the live ones, or else -1, and their count."""
    counts = tl.cumsum(live.to(tl.int32), 0)
    return tl.where(live, counts - 1, -1), tl.max(counts)


@triton.jit
def _take(tiles: tl.tensor, places: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """WIDTH live tiles from index `first` on, padded with a tile that is past any vocabulary."""
    found = places[None, :] == first + tl.arange(0, WIDTH)[:, None]
    return tl.min(tl.where(found, tiles[None, :], MAX_VOCABULARY // TILE), 1)


@triton.jit
def draw(
    row_ptr: tl.tensor,
    vocab: tl.tensor,
    tiles: tl.tensor,
    live: tl.tensor,
    outside: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The best score and its token, as a rank.

    The top token takes part, and the tokens of live tiles that pass min-p and rank above `outside`.
    """
    peak, top_token = value_of(top), token_of(top)
    top_score = gumbel(uniform(key, top_token))
    best = rank(order(top_score), top_token)
    # As g <= -log(u), matching the top token's score takes u <= weight * exp(-g[top]). Few tiles
    # have such a token, and only those compute the logarithms.
    u_scale = 1.001 * tl.exp(-top_score)  # with a margin for rounding
    places, count = _compact(live)
    first = tl.zeros_like(count)
    while first < count:
        logits, ids = load_tiles(row_ptr, vocab, _take(tiles, places, first, WIDTH))
        scaled = (logits - peak) / temperature
        weights, u = tl.exp(scaled), uniform(key, ids)
        is_candidate = (u <= weights * u_scale) & (weights >= min_p) & (ids != top_token)
        if tl.max(is_candidate.to(tl.int32)) > 0:
            is_candidate &= rank(order(logits), ids) > outside
            scores = rank(order(scaled + gumbel(u)), ids)
            best = tl.maximum(best, tl.max(tl.where(is_candidate, scores, best)))
        first += WIDTH
    return best


@triton.jit
def are_outside(
    row_ptr: tl.tensor,
    vocab: tl.tensor,
    tops: tl.tensor,
    lower: tl.tensor,
    higher: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    budget: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether each of two ranks has `top_k` tokens, or a weight of `budget`, above it."""
    lower_mass = tl.zeros((WIDTH, TILE), tl.float32)
    lower_count = tl.zeros((WIDTH, TILE), tl.int32)
    higher_mass, higher_count = lower_mass, lower_count
    tiles = tl.arange(0, tops.shape[0])
    places, count = _compact(tops > lower)
    first = tl.zeros_like(count)
    while first < count:
        logits, ids = load_tiles(row_ptr, vocab, _take(tiles, places, first, WIDTH))
        weights = tl.exp((logits - peak) / temperature)
        ranks = rank(order(logits), ids)
        lower_mass += tl.where(ranks > lower, weights, 0.0)
        lower_count += (ranks > lower).to(tl.int32)
        higher_mass += tl.where(ranks > higher, weights, 0.0)
        higher_count += (ranks > higher).to(tl.int32)
        first += WIDTH
    return (
        (tl.sum(lower_count) >= top_k) | (tl.sum(lower_mass) >= budget),
        (tl.sum(higher_count) >= top_k) | (tl.sum(higher_mass) >= budget),
    )
