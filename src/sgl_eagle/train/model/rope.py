"""RoPE (rotary position embeddings), as SGLang derives them from a drafter's config."""

from typing import Any

import torch
from torch import Tensor

from sgl_eagle.checkpoint.layouts import section
from sgl_eagle.common.errors import SglEagleError

_PLAIN, _SCALED = ("default", "mrope"), ("linear", "llama3", "yarn")


def _parameters(config: dict[str, Any]) -> dict[str, Any]:
    rope = section(config, "rope_parameters") or section(config, "rope_scaling")
    if original := config.get("original_max_position_embeddings"):
        rope = rope | {"original_max_position_embeddings": original}
    return {
        "rope_type": rope.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        **rope,
    }


def unsupported_rotation(config: dict[str, Any]) -> str | None:
    rope = _parameters(config)
    if rope["rope_type"] not in (*_PLAIN, *_SCALED):
        return f"RoPE of type {rope['rope_type']}"
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        return "RoPE on a part of each head"
    if not config.get("rope_is_neox_style", True):
        return "interleaved RoPE"
    # SGLang and transformers read these differently.
    odd = ("attention_factor", "attn_factor", "extrapolation_factor")
    return next((f"RoPE with {key}" for key in odd if rope.get(key) not in (None, 1.0)), None)


class Rope:
    def __init__(self, config: dict[str, Any], dim: int) -> None:
        rope = _parameters(config)
        self._speeds, self._gain = rope["rope_theta"] ** (-torch.arange(0, dim, 2) / dim), 1.0
        if rope["rope_type"] in _SCALED:
            from transformers import LlamaConfig
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            longest = config.get("max_position_embeddings", 2048)
            sizes: dict[str, Any] = {"head_dim": dim, "max_position_embeddings": longest}
            try:
                scaled = LlamaConfig(**sizes, rope_parameters=rope)
                self._speeds, self._gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](scaled)
            except Exception as error:  # Its validators raise errors of several libraries.
                raise SglEagleError(f"cannot use the drafter's RoPE settings: {error}") from None

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """`x` is [rows, heads, dim]."""
        angles = positions[:, None, None] * self._speeds.to(x.device)
        cos, sin = ((self._gain * wave).to(x.dtype) for wave in (angles.cos(), angles.sin()))
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
