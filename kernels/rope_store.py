"""Apply RoPE to K, and write K and V to their slots of a paged KV cache.

Either may first get an RMSNorm of each head. Qwen3-style drafters norm K. An MLA cache is one head
whose V is the normed latent and whose K is the RoPE part, as two views of the same rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .support.kernel import Kernel, Shape

# A program takes as many of a row's heads as fit in this many elements.
_TILE = 1024
# The sizes of DeepSeek's MLA, for the hard cases.
_MLA_LATENT_DIM, _MLA_ROTARY_DIM = 512, 64


def rope_store(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool = False,
    k_weight: Tensor | None = None,
    v_weight: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """One launch, with no host synchronisation.

    k, v: [rows, heads, dim], each with its own dim. Only the last axis need be dense.
    k_cache, v_cache: [slots, heads, dim], likewise. Values saturate in an FP8 cache.
    slots, positions: [rows] integers. Slot 0 is where padding rows point, and is never written.
    cos_sin: [positions, rotary_dim], cosines then sines. The rest of a head of K gets no RoPE.
    interleaved: GPT-J-style RoPE, which pairs neighbours. NeoX style pairs the two halves.
    k_weight, v_weight: [dim], the weight of a norm, or None for no norm.

    Returns the caches.
    """
    _check(k, v, k_cache, v_cache, slots, positions, cos_sin, k_weight, v_weight)
    rows, heads, k_dim = k.shape
    if rows:
        k_block, v_block = triton.next_power_of_2(k_dim), triton.next_power_of_2(v.shape[2])
        head_block = min(triton.next_power_of_2(heads), max(_TILE // max(k_block, v_block), 1))
        tensors = (k, v, k_cache, v_cache)
        rope_store_kernel[(rows, triton.cdiv(heads, head_block))](
            *tensors,
            slots,
            positions,
            cos_sin,
            k_weight,
            v_weight,
            *(stride for tensor in tensors for stride in tensor.stride()[:2]),
            eps,
            HEADS=heads,
            K_DIM=k_dim,
            V_DIM=v.shape[2],
            ROTARY_DIM=cos_sin.shape[1],
            INTERLEAVED=interleaved,
            HEAD_BLOCK=head_block,
            K_BLOCK=k_block,
            V_BLOCK=v_block,
            num_warps=4,
        )
    return k_cache, v_cache


def rope_store_reference(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool = False,
    k_weight: Tensor | None = None,
    v_weight: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`rope_store` in torch, on any device."""
    _check(k, v, k_cache, v_cache, slots, positions, cos_sin, k_weight, v_weight)
    k, v = (
        x.to(torch.float32, copy=True)
        if weight is None
        else torch.rms_norm(x.float(), weight.shape, weight.float(), eps)
        for x, weight in ((k, k_weight), (v, v_weight))
    )
    cos, sin = cos_sin[positions, None].float().chunk(2, dim=-1)
    rotary = k[..., : cos_sin.shape[1]]
    low, high = (rotary[..., ::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, dim=-1)
    low[...], high[...] = low * cos - high * sin, high * cos + low * sin
    for x, cache in ((k, k_cache), (v, v_cache)):
        limit = torch.finfo(cache.dtype).max
        padding = cache[0].clone()
        cache[slots] = (x.clamp(-limit, limit) if cache.itemsize == 1 else x).to(cache.dtype)
        cache[0] = padding
    return k_cache, v_cache


def _check(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_weight: Tensor | None,
    v_weight: Tensor | None,
) -> None:
    """Assert the shapes that `rope_store` documents."""
    rows, heads, k_dim = k.shape
    v_dim, rotary_dim = v.shape[-1], cos_sin.shape[-1]
    assert rotary_dim % 2 == 0 and 0 < rotary_dim <= k_dim, f"cannot rotate {rotary_dim} of {k_dim}"
    assert cos_sin.is_contiguous(), "cos_sin must be contiguous"
    for name, tensor, expected in (
        ("k", k, (rows, heads, k_dim)),
        ("v", v, (rows, heads, v_dim)),
        ("k_cache", k_cache, (len(k_cache), heads, k_dim)),
        ("v_cache", v_cache, (len(k_cache), heads, v_dim)),
        ("slots", slots, (rows,)),
        ("positions", positions, (rows,)),
        ("k_weight", k_weight, (k_dim,)),
        ("v_weight", v_weight, (v_dim,)),
    ):
        if tensor is not None:
            assert tensor.shape == expected, f"{name}: found {tensor.shape}, expected {expected}"
            assert rows == 0 or tensor.stride(-1) == 1, f"{name} has strides {tensor.stride()}"


@triton.jit
def rope_store_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    v_weight_ptr: tl.tensor,
    k_row_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_row_stride: tl.tensor,
    v_head_stride: tl.tensor,
    k_slot_stride: tl.tensor,
    k_cache_head_stride: tl.tensor,
    v_slot_stride: tl.tensor,
    v_cache_head_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
) -> None:
    """One program for each block of a row's heads."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    slot = tl.load(slots_ptr + row).to(tl.int64)
    is_stored = (heads < HEADS) & (slot > 0)

    dims = tl.arange(0, K_BLOCK)[None, :]
    is_rotary = dims < ROTARY_DIM
    if INTERLEAVED:
        is_low, pair, partners = dims % 2 == 0, dims // 2, dims ^ 1
    else:
        is_low, pair = dims < ROTARY_DIM // 2, dims % (ROTARY_DIM // 2)
        partners = (dims + ROTARY_DIM // 2) % ROTARY_DIM
    angle_ptrs = cos_sin_ptr + tl.load(positions_ptr + row).to(tl.int64) * ROTARY_DIM + pair
    cos = tl.load(angle_ptrs, mask=is_rotary & (slot > 0), other=1.0).to(tl.float32)
    sin = tl.load(angle_ptrs + ROTARY_DIM // 2, mask=is_rotary & (slot > 0), other=0.0).to(
        tl.float32
    )

    k_ptrs = k_ptr + row * k_row_stride + heads * k_head_stride
    mask = is_stored & (dims < K_DIM)
    k = tl.load(k_ptrs + dims, mask=mask, other=0.0).to(tl.float32)
    partner = tl.load(k_ptrs + partners, mask=is_stored & is_rotary, other=0.0).to(tl.float32)
    if k_weight_ptr is not None:
        scale = _inverse_rms(k, eps, K_DIM)
        k *= scale * tl.load(k_weight_ptr + dims, mask=dims < K_DIM).to(tl.float32)
        partner *= scale * tl.load(k_weight_ptr + partners, mask=is_rotary, other=0.0).to(
            tl.float32
        )
    k = k * cos + partner * tl.where(is_low, -sin, sin)
    tl.store(k_cache_ptr + slot * k_slot_stride + heads * k_cache_head_stride + dims, k, mask=mask)

    dims = tl.arange(0, V_BLOCK)[None, :]
    mask = is_stored & (dims < V_DIM)
    v_ptrs = v_ptr + row * v_row_stride + heads * v_head_stride
    v = tl.load(v_ptrs + dims, mask=mask, other=0.0).to(tl.float32)
    if v_weight_ptr is not None:
        weight = tl.load(v_weight_ptr + dims, mask=dims < V_DIM).to(tl.float32)
        v *= _inverse_rms(v, eps, V_DIM) * weight
    tl.store(v_cache_ptr + slot * v_slot_stride + heads * v_cache_head_stride + dims, v, mask=mask)


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / DIM + eps)


def _example(shape: Shape, requests: int, device: torch.device) -> tuple[Any, ...]:
    """A Llama-style drafter, with K and V side by side as its projection leaves them."""
    generator = torch.Generator().manual_seed(0)
    head = (shape.kv_heads, shape.head_dim)
    kv = torch.randn(requests, 2, *head, generator=generator).to(device, shape.dtype)
    caches = (kv.new_zeros(4 * requests + 1, *head) for _ in range(2))
    slots = 1 + torch.randperm(4 * requests, generator=generator)[:requests]
    angles = 2 * torch.pi * torch.rand(1024, shape.head_dim // 2, generator=generator)
    positions = torch.randint(len(angles), (requests,), generator=generator)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    return *kv.unbind(1), *caches, slots.to(device), positions.to(device), cos_sin.to(device)


def _hard_cases(shape: Shape, device: torch.device) -> Iterator[tuple]:
    """Normed heads, MLA, and an FP8 cache where there can be one."""
    k, *rest = _example(shape, 2, device)
    yield (k, *rest, False, k[0, 0], None, 1e-6)

    sizes = [_MLA_LATENT_DIM, _MLA_ROTARY_DIM]
    wide = Shape("mla", 1, 1, 1, kv_heads=1, head_dim=sum(sizes), dtype=shape.dtype)
    rows, _, cache, _, slots, positions, table = _example(wide, 2, device)
    (latent, k), (latents, keys) = rows.split(sizes, 2), cache.split(sizes, 2)
    table = table[:, :_MLA_ROTARY_DIM].contiguous()
    yield (k, latent, keys, latents, slots, positions, table, True, None, latent[0, 0], 1e-6)

    # The interpreter rounds to FP8 wrongly, and Triton has no such type before sm_89.
    too_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)
    if isinstance(rope_store_kernel, triton.JITFunction) and not too_old:
        k, v, *caches, slots, positions, table = _example(shape, 2, device)
        yield (k, v, *(each.to(torch.float8_e4m3fn) for each in caches), slots, positions, table)


def _bytes_moved(*arguments: Any) -> int:
    k, v, k_cache, _, slots, positions, cos_sin = arguments[:7]
    values = (k.numel() + v.numel()) * (k.itemsize + k_cache.itemsize)
    return values + slots.nbytes + positions.nbytes + len(k) * cos_sin[0].nbytes


KERNEL = Kernel("rope_store", rope_store, rope_store_reference, _example, _bytes_moved, _hard_cases)
