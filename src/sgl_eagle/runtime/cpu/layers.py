"""SGLang's norms, RoPE and activation on our kernels, as a GPU has each in one launch."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from torch import Tensor, nn

from sgl_eagle.runtime.cpu import linear
from sgl_eagle.runtime.cpu.kernels import copy_drafts, picks, rowwise
from sgl_eagle.runtime.speculation import kernels


def _rms_norm(
    norm: Any, x: Tensor, residual: Tensor | None = None, addition: Any = None, **extras: Any
) -> Tensor | tuple[Tensor, Tensor]:
    addition = extras.get("post_residual_addition", addition)
    if addition is None and x.shape[-1] == norm.hidden_size:
        if residual is None and rowwise.fits(x):
            return rowwise.rms_norm(x, norm.weight, norm.variance_epsilon)
        if residual is not None and rowwise.fits(x, residual):
            return rowwise.add_rms_norm(x, residual, norm.weight, norm.variance_epsilon)
    return norm.forward_native(x, residual, addition)


def _rope(
    rope: Any, positions: Tensor, query: Tensor, key: Tensor, *rest: Any, **extras: Any
) -> tuple[Tensor, Tensor]:
    # The kernel works in place, and a sparse indexer passes its key as the query too.
    if rest or extras or query is key or not rowwise.fits(query, key, rope.cos_sin_cache):
        return rope.forward_native(positions, query, key, *rest, **extras)
    rowwise.rope_(query, key, positions, rope.cos_sin_cache)
    return query, key


def _silu_and_mul(activation: Any, x: Tensor) -> Tensor:
    return rowwise.silu_and_mul(x) if rowwise.fits(x) else activation.forward_native(x)


def _is_plain_norm(layer: Any) -> bool:
    return (
        type(layer) is RMSNorm
        and layer.variance_size_override is None
        and layer.override_orig_dtype is None
        and layer.weight.dtype == torch.float32
    )


def _is_plain_rope(layer: Any) -> bool:
    return (
        isinstance(layer, RotaryEmbedding)
        and type(layer).forward is RotaryEmbedding.forward
        and type(layer).forward_native is RotaryEmbedding.forward_native
        and layer.is_neox_style
        and layer.rotary_dim == layer.head_size
    )


def prepare_model(model: nn.Module, is_drafter: bool) -> None:
    """Put a loaded model on our kernels.

    Layers of other kinds, or of another dtype than float32, keep SGLang's own torch code.
    """
    kernels.native_pick = picks.draft_pick
    kernels.native_copy = copy_drafts.copy_drafts
    for layer in model.modules():
        if _is_plain_norm(layer):
            layer.forward = partial(_rms_norm, layer)
        elif _is_plain_rope(layer):
            layer.forward = partial(_rope, layer)
        elif type(layer) is SiluAndMul:
            layer.forward = partial(_silu_and_mul, layer)
    linear.pack_linear_layers(model, is_drafter)


def argmax(logits: Tensor) -> Tensor:
    return picks.argmax(logits) if rowwise.fits(logits) else logits.argmax(-1)


def store_kv(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> bool:
    """Returns False, having written nothing, for tensors that the kernel does not take."""
    k, v = k.flatten(1), v.flatten(1)
    fits = rowwise.fits(k, v) and all(
        c.dtype == k.dtype and c.is_contiguous() for c in (keys, values)
    )
    if fits:
        rowwise.store_kv_(keys, values, slots, k, v)
    return fits
