"""EAGLE-3 variants that SGLang's models lack. A key in the drafter's config turns each on."""

from collections.abc import Iterable, Iterator
from typing import Any

from sglang.srt.layers.layernorm import RMSNorm
from torch import Tensor, nn


class QKNormRope(nn.Module):
    """Qwen3's QK-norm, then RoPE. It takes RoPE's place, so the K/V-only pass runs it too."""

    def __init__(self, rope: nn.Module, head_dim: int, eps: float) -> None:
        super().__init__()
        self.rope, self.head_dim = rope, head_dim
        self.q_norm, self.k_norm = RMSNorm(head_dim, eps=eps), RMSNorm(head_dim, eps=eps)

    def forward(self, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        q = self.q_norm(q.reshape(-1, self.head_dim).contiguous()).view(q.shape)
        k = self.k_norm(k.reshape(-1, self.head_dim).contiguous()).view(k.shape)
        return self.rope(positions, q, k)


def configure_layer(layer: Any, config: Any) -> None:
    """Turn on the variants that `config` asks for in a Llama-style drafter's decoder layer."""
    layer.norm_before_residual = getattr(config, "norm_before_residual", False)
    if getattr(config, "qk_norm", False):
        attention = layer.self_attn
        attention.rotary_emb = QKNormRope(
            attention.rotary_emb, attention.head_dim, config.rms_norm_eps
        )


def renamed(weights: Iterable[tuple[str, Tensor]], config: Any) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's tensors, under the names that SGLang's loader knows."""
    names = getattr(config, "tensor_names", {})
    for stored, tensor in weights:
        if (name := names.get(stored, stored)) is not None:
            for norm in ("q_norm", "k_norm"):
                name = name.replace(f"self_attn.{norm}", f"self_attn.rotary_emb.{norm}")
            yield name, tensor
