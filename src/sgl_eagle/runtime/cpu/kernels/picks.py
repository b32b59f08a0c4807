"""The argmax of each row of logits, and a chain's next draft: an argmax with Gumbel noise."""

import math
from typing import Any

import torch
from numba import float32, uint64
from torch import Tensor

from sgl_eagle.kernels import draft_pick as triton_pick
from sgl_eagle.kernels.support import noise
from sgl_eagle.runtime.cpu.kernels.launch import (
    FloatBits,
    Floats,
    IndexKernel,
    Ints,
    Longs,
    as_float,
    inline,
    share,
)
from sgl_eagle.runtime.cpu.kernels.simd import load, maximum, reduce_max, splat

_LANES = 32
_TEMPERATURE, _TOP_P, _TOP_K, _MIN_P, _SEED_LO, _SEED_HI = (
    getattr(triton_pick, name).value
    for name in ("TEMPERATURE", "TOP_P", "TOP_K", "MIN_P", "SEED_LO", "SEED_HI")
)
_GAMMA, _MIX_1, _MIX_2 = (
    uint64(each.value % (1 << 64)) for each in (noise._GAMMA, noise._MIX_1, noise._MIX_2)
)
_UNIT, _BELOW_ONE = float32(noise._UNIT.value), float32(noise._BELOW_ONE.value)


def argmax(logits: Tensor) -> Tensor:
    """Float32 [rows, vocab] with dense rows. The lowest id wins a tie, and NaN never wins."""
    out = logits.new_empty(len(logits), dtype=torch.int64)
    _argmax(out, logits, *logits.shape, logits.stride(0))
    return out


@inline
def _row_argmax(logits: Any, at: int, vocab: int) -> int:
    best, start, blocked = float32(-math.inf), 0, vocab - vocab % (8 * _LANES)
    for block in range(0, blocked, 8 * _LANES):
        maxima = splat(best, _LANES)
        for n in range(block, block + 8 * _LANES, _LANES):
            maxima = maximum(maxima, load(logits, at + n, _LANES))
        if reduce_max(maxima) > best:
            best, start = reduce_max(maxima), block
    for n in range(blocked, vocab):
        if logits[at + n] > best:
            best, start = logits[at + n], n
    for n in range(start, vocab):
        if logits[at + n] == best:
            return n
    return 0


@IndexKernel
def _argmax(
    part: int, parts: int, out: Longs, logits: Floats, rows: int, vocab: int, stride: int
) -> None:
    for row in share(rows, part, parts):
        out[row] = _row_argmax(logits, row * stride, vocab)


def draft_pick(
    logits: Tensor,
    positions: Tensor,
    token_map: Tensor | None,
    table: Tensor,
    slots: Tensor,
    strength: float,
    first: bool = False,
    chain: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The Triton kernel of this name, for top-k 1. Logits are float32 and the indices int64."""
    assert logits.dtype == torch.float32 and positions.dtype == slots.dtype == torch.int64
    probs, tokens = logits.new_empty(len(logits), 1), positions.new_empty(len(logits), 1)
    _draft_pick(
        *(probs, tokens, chain, logits, positions, token_map, table, slots, *logits.shape),
        *(logits.stride(0), table.stride(0), -1 if chain is None else chain.stride(0)),
        *(token_map is not None, first, float(strength)),
    )
    return probs, tokens


@inline
def _splitmix(state: Any, index: int) -> Any:
    x = state + _GAMMA + uint64(index) * _GAMMA
    x = (x ^ x >> uint64(30)) * _MIX_1
    x = (x ^ x >> uint64(27)) * _MIX_2
    return x ^ x >> uint64(31)


@inline
def _uniform(key: Any, token: int) -> float:
    return min(float32(_splitmix(key, token) >> uint64(1) | uint64(1)) * _UNIT, _BELOW_ONE)


@IndexKernel
def _draft_pick(
    part: int,
    parts: int,
    probs: Floats,
    tokens: Longs,
    chain: Longs,
    logits: Floats,
    positions: Longs,
    token_map: Longs,
    table: Ints,
    slots: Longs,
    rows: int,
    vocab: int,
    stride: int,
    table_stride: int,
    chain_stride: int,
    mapped: int,
    first: int,
    strength: FloatBits,
) -> None:
    for row in share(rows, part, parts):
        positions[row] += 1 - first
        at, slot = row * stride, slots[row]
        damping = min(
            as_float(table[_TOP_P * table_stride + slot]),
            1 - 1 / table[_TOP_K * table_stride + slot],
        )
        damping = min(damping, 1 - math.sqrt(as_float(table[_MIN_P * table_stride + slot])))
        scale = (
            as_float(strength)
            * min(as_float(table[_TEMPERATURE * table_stride + slot]), 1)
            * damping
        )
        pick = _row_argmax(logits, at, vocab)
        if scale > 0:
            high, low = table[_SEED_HI * table_stride + slot], table[_SEED_LO * table_stride + slot]
            seed = uint64(high << 32 | low & 0xFFFFFFFF)
            key = _splitmix(_splitmix(seed, 0), positions[row] + 1)
            # No noise is below -3, so the likeliest token's score is at least this.
            best = logits[at + pick] - 3 * scale
            for n in range(vocab):
                u = _uniform(key, token_map[n] if mapped else n)
                # The noise is under -log(u), so under 5 for u >= 1/128: few tokens need the logs.
                if u < 1 / 128 or logits[at + n] + 5 * scale > best:
                    score = logits[at + n] - scale * math.log(-math.log1p(-u))
                    if score > best:
                        pick, best = n, score
        probs[row], tokens[row] = 1, token_map[pick] if mapped and not first else pick
        if chain_stride >= 0:
            chain[row * chain_stride] = tokens[row]
