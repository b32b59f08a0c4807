"""GEMM: x @ weight.T, for a weight that was packed once into panels of columns.

A decode step is bound by reading the weights, so the next panel is prefetched while this one is
multiplied. Each output is one chain of multiply-adds, so a row's result is the same in any batch.
"""

from typing import Any

import torch
from numba import float32
from numba.core.registry import cpu_target
from torch import Tensor

from sgl_eagle.runtime.cpu.kernels.launch import Bfloats, Bytes, CpuKernel, Floats, inline, share
from sgl_eagle.runtime.cpu.kernels.simd import fma, load, prefetch, splat, store

# A tile of accumulators is 6 rows by a panel's columns, which fills 3/4 of the vector registers.
# The width follows the CPU features by which Numba keys its cache.
PANEL = 64 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 16
_TILE_ROWS = 6
# The rows that are multiplied together should stay in the L2 cache.
_BLOCK_FLOATS = 1 << 16
# A single tile prefetches this many weights ahead. Several take turns to prefetch the next panel.
_AHEAD = 4096


def pack(weight: Tensor) -> Tensor:
    """[panels, inputs, PANEL], from float32, bfloat16 or int8 [outputs, inputs]."""
    if spare := -len(weight) % PANEL:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, spare))
    return weight.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()


def gemm(x: Tensor, packed: Tensor, scales: Tensor | None = None) -> Tensor:
    """`x` is float32 [rows, inputs]. The result has whole panels of columns.

    An int8 weight has `scales`, one for each of those columns.
    """
    panels, inputs, _ = packed.shape
    rows, width = x.shape
    assert width == inputs and x.dtype == torch.float32, f"{x.shape} {x.dtype}, {packed.shape}"
    out = x.new_empty(rows, panels * PANEL)
    if scales is None:
        kernel = _gemm_float32 if packed.dtype == torch.float32 else _gemm_bfloat16
        kernel(out, x.contiguous(), packed, rows, inputs, panels)
    else:
        _gemm_int8(out, x.contiguous(), packed, scales, rows, inputs, panels)
    return out


@inline
def _tile(
    rows: int, out: Any, x: Any, weight: Any, at: tuple[int, ...], inputs: int, outputs: int
) -> None:
    """`rows` is a constant where this is inlined, so the unused rows cost nothing.

    `at` is the first row, the panel, the first weight to prefetch and the stride of the prefetches.
    """
    row, panel, ahead, stride = at
    x_at, w_at, out_at = row * inputs, panel * inputs * PANEL, row * outputs + panel * PANEL
    s0 = s1 = s2 = s3 = s4 = s5 = splat(float32(0), PANEL)
    for k in range(inputs):
        for line in range(0, PANEL, 16):
            prefetch(weight, ahead + k * stride + line)
        w = load(weight, w_at + k * PANEL, PANEL)
        s0 = fma(splat(x[x_at + k], PANEL), w, s0)
        if rows > 1:
            s1 = fma(splat(x[x_at + inputs + k], PANEL), w, s1)
        if rows > 2:
            s2 = fma(splat(x[x_at + 2 * inputs + k], PANEL), w, s2)
        if rows > 3:
            s3 = fma(splat(x[x_at + 3 * inputs + k], PANEL), w, s3)
        if rows > 4:
            s4 = fma(splat(x[x_at + 4 * inputs + k], PANEL), w, s4)
        if rows > 5:
            s5 = fma(splat(x[x_at + 5 * inputs + k], PANEL), w, s5)
    store(out, out_at, s0)
    if rows > 1:
        store(out, out_at + outputs, s1)
    if rows > 2:
        store(out, out_at + 2 * outputs, s2)
    if rows > 3:
        store(out, out_at + 3 * outputs, s3)
    if rows > 4:
        store(out, out_at + 4 * outputs, s4)
    if rows > 5:
        store(out, out_at + 5 * outputs, s5)


@inline
def _gemm(
    own_panels: range, out: Any, x: Any, weight: Any, rows: int, inputs: int, outputs: int
) -> None:
    blocks = -(-rows // max(_BLOCK_FLOATS // inputs, 8 * _TILE_ROWS))
    for block in range(blocks):
        first = rows * block // blocks
        count = rows * (block + 1) // blocks - first
        tiles = -(-count // _TILE_ROWS)
        stride = -(-PANEL // tiles)
        for panel in own_panels:
            for tile in range(tiles):
                start, end = count * tile // tiles, count * (tile + 1) // tiles
                ahead = (panel + 1) * inputs * PANEL + tile * inputs * PANEL // tiles
                if tiles == 1:
                    ahead = panel * inputs * PANEL + _AHEAD
                at = (first + start, panel, ahead, stride)
                if end - start == 1:
                    _tile(1, out, x, weight, at, inputs, outputs)
                elif end - start == 2:
                    _tile(2, out, x, weight, at, inputs, outputs)
                elif end - start == 3:
                    _tile(3, out, x, weight, at, inputs, outputs)
                elif end - start == 4:
                    _tile(4, out, x, weight, at, inputs, outputs)
                elif end - start == 5:
                    _tile(5, out, x, weight, at, inputs, outputs)
                else:
                    _tile(6, out, x, weight, at, inputs, outputs)


@CpuKernel
def _gemm_float32(
    part: int,
    parts: int,
    out: Floats,
    x: Floats,
    weight: Floats,
    rows: int,
    inputs: int,
    panels: int,
) -> None:
    _gemm(share(panels, part, parts), out, x, weight, rows, inputs, panels * PANEL)


@CpuKernel
def _gemm_bfloat16(
    part: int,
    parts: int,
    out: Floats,
    x: Floats,
    weight: Bfloats,
    rows: int,
    inputs: int,
    panels: int,
) -> None:
    _gemm(share(panels, part, parts), out, x, weight, rows, inputs, panels * PANEL)


@CpuKernel
def _gemm_int8(
    part: int,
    parts: int,
    out: Floats,
    x: Floats,
    weight: Bytes,
    scales: Floats,
    rows: int,
    inputs: int,
    panels: int,
) -> None:
    own_panels, outputs = share(panels, part, parts), panels * PANEL
    _gemm(own_panels, out, x, weight, rows, inputs, outputs)
    for row in range(rows):
        for column in range(own_panels.start * PANEL, own_panels.stop * PANEL):
            out[row * outputs + column] *= scales[column]
