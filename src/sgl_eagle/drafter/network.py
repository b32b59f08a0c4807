"""The EAGLE-3 drafter as training runs it. Parameters are named as in the checkpoint."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Attention(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, self.dim = config["hidden_size"], config["head_dim"]
        self.theta = config["rope_theta"]
        queries = config["num_attention_heads"] * self.dim
        keys = config["num_key_value_heads"] * self.dim
        self.q_proj = nn.Linear(2 * hidden, queries, bias=False)
        self.k_proj = nn.Linear(2 * hidden, keys, bias=False)
        self.v_proj = nn.Linear(2 * hidden, keys, bias=False)
        self.o_proj = nn.Linear(queries, hidden, bias=False)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        speeds = self.theta ** (-torch.arange(0, self.dim, 2, device=x.device) / self.dim)
        angles = positions[:, None] * speeds
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def forward(self, x: Tensor, earlier: list[tuple[Tensor, Tensor]]) -> Tensor:
        """`earlier` holds the keys and values of each earlier draft step, and gains this one's.

        Row t of step s is a draft that began at position t. As in serving, it sees step 0's rows
        up to t, and its own row of each later step.
        """
        step, row = len(earlier), torch.arange(x.shape[1], device=x.device)
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        earlier.append((self._rotate(k, row + step), v))
        visible = torch.cat([row <= row[:, None], *[row == row[:, None]] * step], 1)
        keys, values = (torch.cat(steps, 2) for steps in zip(*earlier, strict=True))
        out = functional.scaled_dot_product_attention(
            self._rotate(q, row + step), keys, values, visible, enable_gqa=True
        )
        return self.o_proj(out.transpose(1, 2).flatten(2))


class _Mlp(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, inner, bias=False)
        self.up_proj = nn.Linear(hidden, inner, bias=False)
        self.down_proj = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class _Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, eps = config["hidden_size"], config["rms_norm_eps"]
        self.input_layernorm = nn.RMSNorm(hidden, eps)
        self.hidden_norm = nn.RMSNorm(hidden, eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden, eps)
        self.self_attn = _Attention(config)
        self.mlp = _Mlp(hidden, config["intermediate_size"])

    def forward(self, state: Tensor, token: Tensor, earlier: list[tuple[Tensor, Tensor]]) -> Tensor:
        both = torch.cat([self.input_layernorm(token), self.hidden_norm(state)], -1)
        state = state + self.self_attn(both, earlier)
        return state + self.mlp(self.post_attention_layernorm(state))


class Drafter(nn.Module):
    """Everything that is trained. The embedding and the head stay the target's."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, eps = config["hidden_size"], config["rms_norm_eps"]
        inputs = len(config["eagle_config"]["eagle_aux_hidden_state_layer_ids"])
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, eps) for _ in range(inputs))
        self.fc = nn.Linear(inputs * hidden, hidden, bias=False)
        self.midlayer = _Layer(config)
        self.norm = nn.RMSNorm(hidden, eps)

    def unroll(self, layers: Tensor, embeddings: Tensor, steps: int) -> Iterator[Tensor]:
        """The head's input at each draft step, [batch, length, hidden].

        `layers` and `embeddings` are the target's, one row per token. Row t of step s has read
        token t + s + 1, and predicts token t + s + 2.
        """
        parts = layers.float().chunk(len(self.fc_norm), -1)
        normed = [norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)]
        state = self.fc(torch.cat(normed, -1)).float()
        earlier: list[tuple[Tensor, Tensor]] = []
        for step in range(steps):
            state = self.midlayer(state, embeddings.roll(-step - 1, 1).float(), earlier)
            yield self.norm(state)
