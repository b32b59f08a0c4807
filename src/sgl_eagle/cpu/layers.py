"""Norms and RoPE in few operations.

Each weight pushes torch's own code out of the CPU's cache, so a decode step pays for the number of
operations between its products, not for their size.
"""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from torch import Tensor, nn


def _rms_norm(
    norm: Any, x: Tensor, residual: Tensor | None = None, addition: Any = None, **extras: Any
) -> Tensor | tuple[Tensor, Tensor]:
    addition = extras.get("post_residual_addition", addition)
    if addition is not None or x.dtype != torch.float32:
        return norm.forward_native(x, residual, addition)
    if residual is not None:
        x = x + residual
    normed = torch.rms_norm(x, (norm.hidden_size,), norm.weight, norm.variance_epsilon)
    return normed if residual is None else (normed, x)


def _rotate(
    rope: Any, positions: Tensor, query: Tensor, key: Tensor, *rest: Any, **extras: Any
) -> tuple[Tensor, Tensor]:
    if rest or extras or query.dim() != 2 or query.dtype != rope.cos_sin_cache.dtype:
        return rope.forward_native(positions, query, key, *rest, **extras)
    rows, half = positions.numel(), rope.head_size // 2
    cos, sin = rope.cos_sin_cache.index_select(0, positions).view(rows, 2, 1, half).unbind(1)
    heads = torch.cat((query, key), 1).view(rows, -1, 2, half)
    first, second = heads.unbind(2)
    crossed = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    torch.addcmul(crossed, second, cos, out=second)
    query, key = heads.view(rows, -1).split_with_sizes((query.shape[1], key.shape[1]), 1)
    return query, key


def _is_plain_norm(layer: Any) -> bool:
    return (
        type(layer) is RMSNorm
        and layer.variance_size_override is None
        and layer.override_orig_dtype is None
    )


def _is_plain_rope(layer: Any) -> bool:
    return (
        isinstance(layer, RotaryEmbedding)
        and type(layer).forward is RotaryEmbedding.forward
        and type(layer).forward_native is RotaryEmbedding.forward_native
        and layer.is_neox_style
        and layer.rotary_dim == layer.head_size
    )


def shorten_layers(model: nn.Module) -> None:
    """Other kinds of norm and RoPE keep SGLang's own code."""
    for layer in model.modules():
        if _is_plain_norm(layer):
            layer.forward = partial(_rms_norm, layer)
        elif _is_plain_rope(layer):
            layer.forward = partial(_rotate, layer)
