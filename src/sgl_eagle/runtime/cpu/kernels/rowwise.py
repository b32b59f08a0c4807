"""The kernels between a layer's GEMMs, each of which works row by row.

Tensors are float32 [rows, width]. Rows may be strided, and each row is dense.
"""

import math

import torch
from numba import float32
from torch import Tensor

from sgl_eagle.runtime.cpu.kernels.launch import (
    CpuKernel,
    FloatBits,
    Floats,
    Longs,
    as_float,
    share,
)
from sgl_eagle.runtime.cpu.kernels.simd import exp


def fits(*tensors: Tensor) -> bool:
    return all(x.dtype == torch.float32 and x.dim() == 2 and x.stride(1) == 1 for x in tensors)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _rms_norm(out, None, x, None, weight, *x.shape, x.stride(0), -1, float(eps))
    return out


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """RMSNorm of `x + residual`, and that sum."""
    out, summed = x.new_empty(x.shape), x.new_empty(x.shape)
    strides = x.stride(0), residual.stride(0)
    _rms_norm(out, summed, x, residual, weight, *x.shape, *strides, float(eps))
    return out, summed


@CpuKernel
def _rms_norm(
    part: int,
    parts: int,
    out: Floats,
    summed: Floats,
    x: Floats,
    residual: Floats,
    weight: Floats,
    rows: int,
    width: int,
    x_stride: int,
    residual_stride: int,
    eps: FloatBits,
) -> None:
    for row in share(rows, part, parts):
        source, at = x, row * x_stride
        if residual_stride >= 0:
            for n in range(width):
                summed[row * width + n] = x[at + n] + residual[row * residual_stride + n]
            source, at = summed, row * width
        squares = float32(0)
        for n in range(width):
            squares += source[at + n] * source[at + n]
        scale = float32(1 / math.sqrt(squares / width + as_float(eps)))
        for n in range(width):
            out[row * width + n] = source[at + n] * scale * weight[n]


def silu_and_mul(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _silu_and_mul(out, gate_up, *out.shape, gate_up.stride(0))
    return out


@CpuKernel
def _silu_and_mul(
    part: int, parts: int, out: Floats, x: Floats, rows: int, width: int, stride: int
) -> None:
    for row in share(rows, part, parts):
        for n in range(width):
            gate, up = x[row * stride + n], x[row * stride + width + n]
            out[row * width + n] = gate / (float32(1) + exp(-gate)) * up


def rope_(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    """NeoX-style RoPE in place. `cos_sin` is [positions, head size], with the cosines first."""
    assert positions.shape == q.shape[:1] == k.shape[:1], (positions.shape, q.shape, k.shape)
    layout = (q.shape[1], q.stride(0), k.shape[1], k.stride(0))
    _rope(q, k, _longs(positions), cos_sin, len(q), *layout, *cos_sin.shape)


@CpuKernel
def _rope(
    part: int,
    parts: int,
    q: Floats,
    k: Floats,
    positions: Longs,
    cos_sin: Floats,
    rows: int,
    q_width: int,
    q_stride: int,
    k_width: int,
    k_stride: int,
    max_positions: int,
    head_size: int,
) -> None:
    half = head_size // 2
    for row in share(rows, part, parts):
        # A draft can reach past the table's end. It is never accepted there.
        angles = min(positions[row], max_positions - 1) * head_size
        for x, at, width in ((q, row * q_stride, q_width), (k, row * k_stride, k_width)):
            for head in range(at, at + width, head_size):
                for n in range(half):
                    cos, sin = cos_sin[angles + n], cos_sin[angles + half + n]
                    first, second = x[head + n], x[head + half + n]
                    x[head + n] = first * cos - second * sin
                    x[head + half + n] = second * cos + first * sin


def store_kv_(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """keys[slots], values[slots] = k, v. The caches are dense, and may have an axis of heads."""
    assert slots.shape == k.shape[:1] == v.shape[:1], (slots.shape, k.shape, v.shape)
    assert (keys.stride(0), values.stride(0)) == (k.shape[1], v.shape[1]), (keys.shape, k.shape)
    layout = (k.shape[1], k.stride(0), v.shape[1], v.stride(0))
    _store_kv(keys, values, _longs(slots), k, v, len(k), *layout)


@CpuKernel
def _store_kv(
    part: int,
    parts: int,
    keys: Floats,
    values: Floats,
    slots: Longs,
    k: Floats,
    v: Floats,
    rows: int,
    k_width: int,
    k_stride: int,
    v_width: int,
    v_stride: int,
) -> None:
    for row in share(rows, part, parts):
        for cache, x, width, stride in (
            (keys, k, k_width, k_stride),
            (values, v, v_width, v_stride),
        ):
            at = slots[row] * width
            for n in range(width):
                cache[at + n] = x[row * stride + n]


def _longs(indices: Tensor) -> Tensor:
    return indices.long().contiguous()
