"""The EAGLE-3 drafter as training runs it: one Llama or Qwen3 layer.

The config is read as the patched SGLang reads it, and parameters are named as in the checkpoint.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sgl_eagle.checkpoint.layouts import LAYER_IDS, input_norms, section
from sgl_eagle.train.data.draft_mask import DraftMask
from sgl_eagle.train.model.rope import Rope


def _norm(config: dict[str, Any], width: int, wanted: Any = True) -> nn.Module:
    return nn.RMSNorm(width, config.get("rms_norm_eps", 1e-6)) if wanted else nn.Identity()


class _Attention(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        self.dim = config.get("head_dim", hidden // heads)
        kv_size = config.get("num_key_value_heads", heads) * self.dim
        self.q_proj = nn.Linear(2 * hidden, heads * self.dim, bias=False)
        self.k_proj = nn.Linear(2 * hidden, kv_size, bias=False)
        self.v_proj = nn.Linear(2 * hidden, kv_size, bias=False)
        self.o_proj = nn.Linear(heads * self.dim, hidden, bias=False)
        self.q_norm = _norm(config, self.dim, config.get("qk_norm"))
        self.k_norm = _norm(config, self.dim, config.get("qk_norm"))
        self._rope = Rope(config, self.dim)
        self._qkv_sizes = [heads * self.dim, kv_size, kv_size]

    def qkv_weights(self) -> tuple[Tensor, ...]:
        """The fused QKV weight in two halves: for the embedding, and for the hidden state."""
        return torch.cat([self.q_proj.weight, self.k_proj.weight, self.v_proj.weight]).chunk(2, 1)

    def forward(self, qkv: Tensor, drafts: DraftMask, window: int | None) -> Tensor:
        q, k, v = (part.unflatten(1, (-1, self.dim)) for part in qkv.split(self._qkv_sizes, 1))
        if not isinstance(self.q_norm, nn.Identity):
            q, k = self.q_norm(q.float()).to(v.dtype), self.k_norm(k.float()).to(v.dtype)
        positions = drafts.positions
        if drafts.step == 0:
            drafts.append_kv(self._rope(k, drafts.all_positions), v)
            q = q.index_select(0, drafts.rows)
        else:
            drafts.append_kv(self._rope(k, positions), v)
        return self.o_proj(drafts.attend(self._rope(q, positions), window).flatten(1))


class _Mlp(nn.Module):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, intermediate, bias=False)
        self.up_proj = nn.Linear(hidden, intermediate, bias=False)
        self.down_proj = nn.Linear(intermediate, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class _Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden = config["hidden_size"]
        self.input_layernorm = _norm(config, hidden)
        self.hidden_norm = _norm(config, hidden)
        self.post_attention_layernorm = _norm(config, hidden)
        self.self_attn = _Attention(config)
        self.mlp = _Mlp(hidden, config["intermediate_size"])


class Drafter(nn.Module):
    """Everything that is trained: all but the embedding and the LM head."""

    def __init__(self, config: dict[str, Any], window: int | None = None) -> None:
        super().__init__()
        self.config, self.window = config, window
        hidden, inputs = config["hidden_size"], len(section(config, "eagle_config")[LAYER_IDS])
        width = config.get("target_hidden_size", hidden)
        joint, per_layer = input_norms(config)
        self.input_norm = _norm(config, inputs * width, joint)
        self.fc_norm = nn.ModuleList(_norm(config, width) for _ in range(inputs) if per_layer)
        self.fc = nn.Linear(inputs * width, hidden, bias=False)
        self.midlayer = _Layer(config)
        self.norm = _norm(config, hidden)

    def fuse_features(self, layers: Tensor) -> Tensor:
        """Feature fusion: the target's hidden states, [rows, layers * width], through `fc`."""
        x, weight = self.input_norm(layers.float()), self.fc.weight
        if self.fc_norm:
            # With the norms' scales folded into `fc`, no gradient is needed of its wide input.
            parts, eps = x.unflatten(1, (len(self.fc_norm), -1)), self.norm.eps
            x = functional.rms_norm(parts, parts.shape[-1:], eps=eps).flatten(1)  # type: ignore[arg-type]
            weight = weight * torch.cat([*self.fc_norm.parameters()])
        return functional.linear(x, weight).float()

    def unroll(
        self, layers: Tensor, embeddings: Tensor, steps: int, drafts: DraftMask | None = None
    ) -> Iterator[Tensor]:
        """The LM head's input at each unroll step, [1, drafts, hidden], while a draft is left.

        `layers` and `embeddings` are [1, rows, width]. By default they are one sample, with a draft
        from every row. A row with no draft costs only its projections.
        """
        (layers,), (embeddings,) = layers, embeddings
        drafts = drafts or DraftMask([len(layers)], [0], layers.device)
        layer, config = self.midlayer, self.config
        token_weight, state_weight = layer.self_attn.qkv_weights()
        # Every step reads the same tokens, one row further on, so they are projected once.
        token_qkv = functional.linear(layer.input_layernorm(embeddings.float()), token_weight)
        for _ in range(steps):
            if not len(drafts.rows):
                return
            first = drafts.step == 0
            state = self.fuse_features(layers) if first else drafts.state
            normed = layer.hidden_norm(state)
            qkv = token_qkv.roll(-1, 0) if first else token_qkv.index_select(0, drafts.reads)
            qkv = qkv + functional.linear(normed, state_weight)
            state = normed if config.get("norm_before_residual") else state
            state = state.index_select(0, drafts.rows) if first else state
            state = state + layer.self_attn(qkv, drafts, self.window)
            state = state + layer.mlp(layer.post_attention_layernorm(state))
            normed = self.norm(state)
            drafts.state = normed if config.get("norm_output") else state
            yield (normed if config.get("norm_before_head", True) else state)[None]
            drafts.advance()
