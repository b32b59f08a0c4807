"""Inside the server: what SGLang's EAGLE-3 drafters lack. The check's config turns each part on."""

from collections.abc import Iterable, Iterator
from typing import Any

from sglang.srt.layers.layernorm import RMSNorm
from torch import Tensor, nn


class LayerOutputs(list[int]):
    """Layer ids that are known to name outputs, so that no target guesses what they name."""

    name_outputs = True


class _NormThenRotate(nn.Module):
    """Qwen3's norm of each head. In the rotation's place, it also serves a pass for K and V."""

    def __init__(self, rotate: nn.Module, head_dim: int, eps: float) -> None:
        super().__init__()
        self.rotate, self.head_dim = rotate, head_dim
        self.q_norm, self.k_norm = RMSNorm(head_dim, eps=eps), RMSNorm(head_dim, eps=eps)

    def forward(self, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        q = self.q_norm(q.reshape(-1, self.head_dim).contiguous()).view(q.shape)
        k = self.k_norm(k.reshape(-1, self.head_dim).contiguous()).view(k.shape)
        return self.rotate(positions, q, k)


def add_qk_norm(attention: Any, eps: float) -> None:
    attention.rotary_emb = _NormThenRotate(attention.rotary_emb, attention.head_dim, eps)


def renamed(weights: Iterable[tuple[str, Tensor]], config: Any) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's tensors, under the names that SGLang's loader knows."""
    names = getattr(config, "tensor_names", {})
    for stored, tensor in weights:
        if (name := names.get(stored, stored)) is not None:
            for norm in ("q_norm", "k_norm"):
                name = name.replace(f"self_attn.{norm}", f"self_attn.rotary_emb.{norm}")
            yield name, tensor
