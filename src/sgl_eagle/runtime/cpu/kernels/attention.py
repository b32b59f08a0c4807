"""Attention over a paged KV cache, one query at a time, for passes with few queries a request.

It reads the cache in place. A query's result depends only on the keys that it sees, so it is the
same in a decode step and in a verify.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import float32
from torch import Tensor

from sgl_eagle.runtime.cpu.kernels.launch import (
    Bools,
    CpuKernel,
    FloatBits,
    Floats,
    Ints,
    Longs,
    as_float,
    inline,
    share,
)
from sgl_eagle.runtime.cpu.kernels.simd import (
    exp,
    fma,
    load,
    maximum,
    pointer_to,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
)

_LANES = 8
# Keys are taken four at a time, and prefetched this many ahead.
_PREFETCH = 8


class Visibility(NamedTuple):
    """The attention mask of one forward pass. The lengths and `requests` are int64.

    `req_to_token[requests[i]]` lists request i's KV slots. Its queries are `query_lens[i]`
    consecutive rows, and all see its first `prefix_lens[i]` slots. `tail`, [batch, queries, n],
    says which of the next n slots each query sees. Without it, query j sees the next j + 1.
    """

    req_to_token: Tensor
    requests: Tensor
    prefix_lens: Tensor
    query_lens: Tensor
    tail: Tensor | None = None


def fits(q: Tensor, k: Tensor, v: Tensor, v_dim: int) -> bool:
    return (
        v_dim % _LANES == 0
        and k.is_contiguous()
        and v.is_contiguous()
        and all(x.dtype == torch.float32 and x.shape[2] % _LANES == 0 for x in (q, k, v))
    )


def attend(
    seen: Visibility, q: Tensor, k: Tensor, v: Tensor, v_dim: int, scale: float, window: int | None
) -> Tensor:
    """q is [rows, heads, dim]; k and v are whole caches, [slots, kv_heads, dim].

    The result has the first `v_dim` of v's columns. With a sliding `window`, a query sees itself
    and that many keys before it.
    """
    rows, heads, dim = q.shape
    if q.stride()[1:] != (dim, 1):
        q = q.contiguous()
    out, table = q.new_empty(rows, heads, v_dim), seen.req_to_token
    assert table.dtype == torch.int32 and k.shape[2] == dim
    _attend(
        *(out, q, k, v, *seen, len(seen.requests), table.stride(0)),
        0 if seen.tail is None else seen.tail.shape[2],
        *(q.stride(0), heads, k.shape[1], dim, v.shape[2], v_dim, float(scale)),
        -1 if window is None else window,
    )
    return out


@inline
def _kv_offsets(cache: Any, slots: Any, at: int, step: int) -> tuple[int, int, int, int]:
    """Where the rows of four slots start in the cache. Prefetches those of later slots."""
    for later in range(at + _PREFETCH, at + _PREFETCH + 4):
        for line in range(0, step, 16):
            prefetch(cache, slots[later] * step + line)
    return slots[at] * step, slots[at + 1] * step, slots[at + 2] * step, slots[at + 3] * step


@inline
def _qk_dots(
    scores: Any, at: int, q: Any, q_at: int, k: Any, rows: Any, k_at: int, dim: int
) -> None:
    """One head's dot products with four keys."""
    s0 = s1 = s2 = s3 = splat(float32(0), _LANES)
    for n in range(0, dim, _LANES):
        x = load(q, q_at + n, _LANES)
        s0 = fma(x, load(k, rows[0] + k_at + n, _LANES), s0)
        s1 = fma(x, load(k, rows[1] + k_at + n, _LANES), s1)
        s2 = fma(x, load(k, rows[2] + k_at + n, _LANES), s2)
        s3 = fma(x, load(k, rows[3] + k_at + n, _LANES), s3)
    scores[at], scores[at + 1] = reduce_sum(s0), reduce_sum(s1)
    scores[at + 2], scores[at + 3] = reduce_sum(s2), reduce_sum(s3)


@inline
def _softmax(scores: Any, at: int, count: int, padded: int, scale: float) -> None:
    """The softmax of `count` scores, in place. The padding after them gets no weight."""
    for key in range(at + count, at + padded):
        scores[key] = -np.inf
    maxima, zero = load(scores, at, _LANES), splat(float32(0), _LANES)
    for key in range(at, at + padded, _LANES):
        maxima = maximum(maxima, load(scores, key, _LANES))
    exp_sum, offset = zero, splat(-reduce_max(maxima) * scale, _LANES)
    for key in range(at, at + padded, _LANES):
        weights = exp(fma(load(scores, key, _LANES), splat(scale, _LANES), offset))
        exp_sum = fma(weights, splat(float32(1), _LANES), exp_sum)
        store(scores, key, weights)
    normaliser = splat(float32(1) / reduce_sum(exp_sum), _LANES)
    for key in range(at, at + padded, _LANES):
        store(scores, key, fma(load(scores, key, _LANES), normaliser, zero))


@inline
def _add_values(
    weights: Any, at: int, out: Any, out_at: int, v: Any, rows: Any, v_at: int, dim: int
) -> None:
    """Add four weighted values to one head's output."""
    w0, w1 = splat(weights[at], _LANES), splat(weights[at + 1], _LANES)
    w2, w3 = splat(weights[at + 2], _LANES), splat(weights[at + 3], _LANES)
    for n in range(0, dim, _LANES):
        x = fma(w0, load(v, rows[0] + v_at + n, _LANES), load(out, out_at + n, _LANES))
        x = fma(w1, load(v, rows[1] + v_at + n, _LANES), x)
        x = fma(w2, load(v, rows[2] + v_at + n, _LANES), x)
        store(out, out_at + n, fma(w3, load(v, rows[3] + v_at + n, _LANES), x))


@inline
def _one_query(
    out: Any,
    out_at: int,
    q: Any,
    q_at: int,
    k: Any,
    v: Any,
    slots: Any,
    first: int,
    count: int,
    scores: Any,
    scale: float,
    shape: tuple[int, int, int],
    own_heads: range,
    dim: int,
    v_dim: int,
) -> None:
    kv_heads, group, v_row = shape
    padded = -(-count // _LANES) * _LANES
    for key in range(0, count, 4):
        rows = _kv_offsets(k, slots, first + key, kv_heads * dim)
        for kv in own_heads:
            for head in range(kv * group, (kv + 1) * group):
                _qk_dots(scores, head * padded + key, q, q_at + head * dim, k, rows, kv * dim, dim)
    for key in range(-_PREFETCH, 0, 4):
        _kv_offsets(v, slots, first + key, kv_heads * v_row)
    for head in range(own_heads.start * group, own_heads.stop * group):
        _softmax(scores, head * padded, count, padded, scale)
    for n in range(own_heads.start * group * v_dim, own_heads.stop * group * v_dim):
        out[out_at + n] = 0
    for key in range(0, count, 4):
        rows = _kv_offsets(v, slots, first + key, kv_heads * v_row)
        for kv in own_heads:
            for head in range(kv * group, (kv + 1) * group):
                _add_values(
                    scores,
                    head * padded + key,
                    out,
                    out_at + head * v_dim,
                    v,
                    rows,
                    kv * v_row,
                    v_dim,
                )


@CpuKernel
def _attend(
    part: int,
    parts: int,
    out: Floats,
    q: Floats,
    k: Floats,
    v: Floats,
    table: Ints,
    requests: Longs,
    prefix_lens: Longs,
    query_lens: Longs,
    tail: Bools,
    batch: int,
    table_stride: int,
    tail_len: int,
    q_stride: int,
    heads: int,
    kv_heads: int,
    dim: int,
    v_row: int,
    v_dim: int,
    scale: FloatBits,
    window: int,
) -> None:
    shape, row, max_keys = (kv_heads, heads // kv_heads, v_row), -1, 0
    for request in range(batch):
        max_keys = max(max_keys, prefix_lens[request] + max(tail_len, query_lens[request]))
    # The list of a query's slots has room for prefetching on either side.
    slot_list = np.empty(max_keys + 2 * _PREFETCH + 4, np.int64)
    scratch = np.empty(heads * (max_keys + _LANES), np.float32)
    # The work is split over the parts by request, or else by query, or else by KV head.
    by_head = batch * query_lens[0] < parts
    own_heads = share(kv_heads, part, parts) if by_head else range(kv_heads)
    for request in range(batch):
        at, prefix = requests[request] * table_stride, prefix_lens[request]
        for query in range(query_lens[request]):
            row += 1
            if not by_head and (request if batch >= 4 * parts else row) % parts != part:
                continue
            slots, scores = pointer_to(slot_list), pointer_to(scratch)
            end = _PREFETCH + (prefix if tail_len else prefix + query + 1)
            for key in range(end - _PREFETCH):
                slots[_PREFETCH + key] = table[at + key]
            for key in range(tail_len):
                slots[end] = table[at + prefix + key]
                end += tail[row * tail_len + key]
            for key in range(end, end + _PREFETCH + 4):
                slots[key] = slots[end - 1]
            first = _PREFETCH if window < 0 else max(_PREFETCH, end - window - 1)
            where = (out, row * heads * v_dim, q, row * q_stride, k, v, slots, first, end - first)
            if dim == v_dim == 64:  # A constant head size lets LLVM unroll the inner loops.
                _one_query(*where, scores, as_float(scale), shape, own_heads, 64, 64)
            else:
                _one_query(*where, scores, as_float(scale), shape, own_heads, dim, v_dim)
