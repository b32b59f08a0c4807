"""One drafter, written as each producer writes it, and what it should compute."""

import json

import torch
from safetensors.torch import save_file
from torch.nn import functional

IDS = "eagle_aux_hidden_state_layer_ids"
VOCABULARY, HIDDEN, DEPTH, HEAD_DIM = 320, 64, 8, 16
# The default for a target of 8 layers, named both ways.
OUTPUTS, INPUTS = [1, 3, 4], [2, 4, 5]
TOKENS = [3, 4, 70, 71, 72, 73, 200, 319]
TARGET = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": DEPTH,
    "max_position_embeddings": 1024,
}
DECODER = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD_DIM,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
PRODUCERS = ["SpecForge", "ModelOpt", "speculators", "SafeAILab", "AngelSlim"]


def weights(shapes, seed):
    """No norm's weight is 1, so that a norm in the wrong place shows."""
    random = torch.Generator().manual_seed(seed)
    return {
        f"{name}.weight": 0.5 + torch.rand(shape, generator=random)
        if isinstance(shape, int)
        else 0.15 * torch.randn(shape, generator=random)
        for name, shape in shapes.items()
    }


def layer(prefix, first=True, qk_norm=False, heads=4, kv_heads=2):
    width = HIDDEN * (1 + first)
    shapes = {
        "input_layernorm": HIDDEN,
        **({"hidden_norm": HIDDEN} if first else {}),
        "self_attn.q_proj": (heads * HEAD_DIM, width),
        "self_attn.k_proj": (kv_heads * HEAD_DIM, width),
        "self_attn.v_proj": (kv_heads * HEAD_DIM, width),
        "self_attn.o_proj": (HIDDEN, heads * HEAD_DIM),
        "post_attention_layernorm": HIDDEN,
        "mlp.gate_proj": (96, HIDDEN),
        "mlp.up_proj": (96, HIDDEN),
        "mlp.down_proj": (HIDDEN, 96),
        **({"self_attn.q_norm": HEAD_DIM, "self_attn.k_norm": HEAD_DIM} if qk_norm else {}),
    }
    return weights({f"{prefix}.{name}": shape for name, shape in shapes.items()}, 1 + first)


def drafter(producer, trained=None):
    """The config and the tensors: random ones, or those of a checkpoint that `train` wrote."""
    prefix = "layers.0" if producer in ("ModelOpt", "speculators") else "midlayer"
    tensors = layer(prefix)
    tensors |= weights(
        {"fc": (HIDDEN, 3 * HIDDEN), "norm": HIDDEN, "lm_head": (len(TOKENS), HIDDEN)}, 0
    )
    for name, tensor in (trained or {}).items():
        tensors[name.replace("midlayer", prefix)] = tensor.float()
    tensors["d2t"] = torch.tensor(TOKENS) - torch.arange(len(TOKENS))
    tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), torch.tensor(TOKENS))
    nested = {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {IDS: OUTPUTS}}
    config = {
        "SpecForge": DECODER | nested,
        "ModelOpt": DECODER | nested,
        "SafeAILab": DECODER | {"architectures": ["LlamaForCausalLM"]},
        "AngelSlim": DECODER | {"architectures": ["Eagle3LlamaForCausalLM"]},
        "speculators": {
            "architectures": ["Eagle3Speculator"],
            "auto_map": {"": "config.Eagle3SpeculatorConfig"},
            "speculators_model_type": "eagle3",
            "transformer_layer_config": dict(DECODER),
            "norm_before_residual": False,
            "target_hidden_size": None,
            IDS: INPUTS,
        },
    }[producer]
    return config | {"draft_vocab_size": len(TOKENS)}, tensors


def write(folder, config, tensors, storage="safetensors"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if storage == "bin":
        torch.save(tensors, folder / "pytorch_model.bin")
    elif storage == "sharded":
        files = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
        for file in set(files.values()):
            save_file({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        save_file(tensors, folder / "model.safetensors")
    return folder


class Network:
    """EAGLE-3 as its trainers run it, with no cache: each step reads the whole sequence."""

    def __init__(
        self, tensors, *, normed_residual=False, feed_normed=False, head_norm=True, window=None
    ):
        self.w = {
            name.replace("midlayer", "layers.0").removesuffix(".weight"): tensor
            for name, tensor in tensors.items()
        }
        self.normed_residual, self.feed_normed = normed_residual, feed_normed
        self.head_norm, self.window = head_norm, window

    def _norm(self, name, x):
        if name not in self.w:
            return x
        return functional.rms_norm(x, x.shape[-1:], self.w[name], DECODER["rms_norm_eps"])

    def _attend(self, name, x):
        at = torch.arange(len(x))
        angles = at[:, None] * DECODER["rope_theta"] ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)

        def heads(part):
            y = (x @ self.w[f"{name}.{part}_proj"].T).unflatten(-1, (-1, HEAD_DIM)).transpose(0, 1)
            if part == "v":
                return y
            y = torch.complex(*self._norm(f"{name}.{part}_norm", y).chunk(2, -1))
            y = y * torch.exp(1j * angles)
            return torch.cat([y.real, y.imag], -1)

        distance = at[:, None] - at
        visible = (distance >= 0) & (distance < (self.window or len(x)))
        out = functional.scaled_dot_product_attention(*map(heads, "qkv"), visible, enable_gqa=True)
        return out.transpose(0, 1).flatten(1) @ self.w[f"{name}.o_proj"].T

    def _layer(self, name, state, embeddings):
        if name == "layers.0":
            normed = self._norm(f"{name}.hidden_norm", state)
            x = torch.cat([self._norm(f"{name}.input_layernorm", embeddings), normed], -1)
            state = normed if self.normed_residual else state
        else:
            x = self._norm(f"{name}.input_layernorm", state)
        state = state + self._attend(f"{name}.self_attn", x)
        x = self._norm(f"{name}.post_attention_layernorm", state)
        gate, up, down = (self.w[f"{name}.mlp.{part}_proj"].T for part in ("gate", "up", "down"))
        return state + (functional.silu(x @ gate) * (x @ up)) @ down

    def draft(self, captured, following, steps=3):
        """Each step's logits, given the target's states and the token that follows each."""
        parts = self._norm("input_norm", captured).chunk(3, -1)
        states = torch.cat([self._norm(f"fc_norm.{n}", x) for n, x in enumerate(parts)], -1)
        states, tokens, logits = states @ self.w["fc"].T, list(following), []
        for _ in range(steps):
            out = states
            for name in ("layers.0", "layers.1"):
                if f"{name}.mlp.up_proj" in self.w:
                    out = self._layer(name, out, self.w["embed_tokens"][tokens])
            raw, normed = out[-1], self._norm("norm", out[-1])
            logits.append(self.w["lm_head"] @ (normed if self.head_norm else raw))
            best = int(logits[-1].argmax())
            tokens.append(best + int(self.w["d2t"][best]) if "d2t" in self.w else best)
            states = torch.cat([states, (normed if self.feed_normed else raw)[None]])
        return torch.stack(logits)
