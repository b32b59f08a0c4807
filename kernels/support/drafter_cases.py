"""The variants of the drafter's kernels that a server launches, beyond each one's example."""

from collections.abc import Iterator

import torch
import triton

from .. import draft_pick, norm_concat, rope_store
from .kernel import Shape

_MLA_LATENT, _MLA_ROTATED = 512, 64


def picks(shape: Shape, device: torch.device) -> Iterator[tuple]:
    """The first and the later steps of a chain, and of a tree."""
    chain = torch.zeros(2, 3, dtype=torch.int64, device=device)[:, 1]
    tree = min(4, shape.draft_vocabulary)
    for topk, first, column in (
        (1, True, None),
        (1, False, chain),
        (tree, True, None),
        (tree, False, None),
    ):
        yield (
            *draft_pick.KERNEL.example(shape, 2, device),
            topk,
            draft_pick.STRENGTH,
            first,
            column,
        )


def norms(shape: Shape, device: torch.device) -> Iterator[tuple]:
    """Three of the target's layers, side by side and with no embedding."""
    _, eps, rows, weight, *_ = norm_concat.KERNEL.example(shape, 2, device)
    layers = rows.repeat(1, 3)[:2].chunk(3, dim=1)
    yield (None, eps, *(tensor for layer in layers for tensor in (layer, weight)))


def stores(shape: Shape, device: torch.device) -> Iterator[tuple]:
    """Normed heads, MLA, and an FP8 cache where there can be one."""
    k, *rest = rope_store.KERNEL.example(shape, 2, device)
    yield (k, *rest, False, k[0, 0], None, 1e-6)

    sizes = [_MLA_LATENT, _MLA_ROTATED]
    wide = Shape("mla", 1, 1, 1, kv_heads=1, head_dim=sum(sizes), dtype=shape.dtype)
    rows, _, cache, _, slots, positions, table = rope_store.KERNEL.example(wide, 2, device)
    (latent, k), (latents, keys) = rows.split(sizes, 2), cache.split(sizes, 2)
    table = table[:, :_MLA_ROTATED].contiguous()
    yield (k, latent, keys, latents, slots, positions, table, True, None, latent[0, 0], 1e-6)

    # The interpreter rounds to FP8 wrongly, and Triton has no such type before sm_89.
    too_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)
    if isinstance(rope_store.rope_store_kernel, triton.JITFunction) and not too_old:
        k, v, *caches, slots, positions, table = rope_store.KERNEL.example(shape, 2, device)
        yield (k, v, *(each.to(torch.float8_e4m3fn) for each in caches), slots, positions, table)
