"""Tiny random models and drafters.

Only the four `LIVELY` tokens ever score well, and a drafter proposes only those. So even a random
drafter is right a quarter of the time, and every path through verify is taken.
"""

import json
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    DeepseekV3Config,
    GlmMoeDsaConfig,
    GPT2Config,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from sgl_eagle.checkpoint.writer import drafter_config
from sgl_eagle.train.model.network import Drafter

VOCABULARY = 320
HIDDEN = 64
LIVELY = [70, 71, 72, 73]
LAYERS = [1, 2, 4]
LEARNED_POSITIONS = 128
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 0,
}
# SGLang's Triton decode kernel needs the latent, with and without RoPE's part, to round up to the
# same power of two.
LATENT = 56
MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": LATENT,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
}
# Most prompts are longer than `index_topk`. With few heads, many keys would tie at a score of 0.
INDEXER = {
    "index_topk": 16,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "indexer_rope_interleave": True,
}
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def prompts(count, seed=0, longest=40):
    rng = random.Random(seed)
    return [rng.choices(range(3, 259), k=rng.randint(1, longest)) for _ in range(count)]


def _write_target(folder, config):
    special = ["<|end|>", "<|user|>", "<|assistant|>"]
    words = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=special[0], chat_template=TEMPLATE
    ).save_pretrained(folder)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    head = model.lm_head.weight.data
    # Rows in opposite pairs, so that one of the four is always well above the rest.
    pair = 8 * head[LIVELY[:2]]
    head *= 0.01
    head[LIVELY] = torch.cat([pair, -pair])
    model.save_pretrained(folder)
    return folder


def _write_drafter(folder, config, tensors):
    tensors["lm_head.weight"] = torch.randn(len(LIVELY), HIDDEN)
    tensors["d2t"] = torch.tensor(LIVELY) - torch.arange(len(LIVELY))
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def llama(folder):
    """The target's folder and the drafter's."""
    config = LlamaConfig(**SHAPE, num_key_value_heads=2)
    target = _write_target(folder / "llama", config)
    drafter = drafter_config(config.to_dict(), LAYERS, len(LIVELY))
    return target, _write_drafter(folder / "llama-drafter", drafter, Drafter(drafter).state_dict())


def gpt2(folder):
    """A target whose positions index an embedding."""
    shape = {"n_embd": HIDDEN, "n_layer": 2, "n_head": 4, "n_positions": LEARNED_POSITIONS}
    config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=None, eos_token_id=0, **shape)
    return _write_target(folder / "gpt2", config)


def deepseek(folder):
    """Kimi's architecture, MLA and experts, with an MLA drafter."""
    config = DeepseekV3Config(**SHAPE, **MLA, **EXPERTS)
    target = _write_target(folder / "deepseek", config)
    drafter = config.to_dict() | {
        "architectures": ["Eagle3DeepseekV2ForCausalLM"],
        "num_hidden_layers": 1,
        "draft_vocab_size": len(LIVELY),
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": LAYERS},
    }
    matrices = {
        "fc": (HIDDEN, 3 * HIDDEN),
        "layers.0.self_attn.q_a_proj": (48, 2 * HIDDEN),
        "layers.0.self_attn.q_b_proj": (4 * (16 + 8), 48),
        "layers.0.self_attn.kv_a_proj_with_mqa": (LATENT + 8, 2 * HIDDEN),
        "layers.0.self_attn.kv_b_proj": (4 * (16 + 16), LATENT),
        "layers.0.self_attn.o_proj": (HIDDEN, 4 * 16),
        "layers.0.mlp.gate_proj": (128, HIDDEN),
        "layers.0.mlp.up_proj": (128, HIDDEN),
        "layers.0.mlp.down_proj": (HIDDEN, 128),
    }
    norms = {
        "norm": HIDDEN,
        "layers.0.hidden_norm": HIDDEN,
        "layers.0.input_layernorm": HIDDEN,
        "layers.0.post_attention_layernorm": HIDDEN,
        "layers.0.self_attn.q_a_layernorm": 48,
        "layers.0.self_attn.kv_a_layernorm": LATENT,
    }
    tensors = {f"{name}.weight": 0.15 * torch.randn(shape) for name, shape in matrices.items()}
    tensors |= {f"{name}.weight": torch.ones(width) for name, width in norms.items()}
    return target, _write_drafter(folder / "deepseek-drafter", drafter, tensors)


def kimi_drafter(folder, drafter, eagle31):
    """`deepseek`'s drafter as TorchSpec publishes Kimi's, with a head and an embedding."""
    config = json.loads((drafter / "config.json").read_text())
    tensors = load_file(drafter / "model.safetensors")
    keys = [*SHAPE, *MLA, "architectures", "eagle_config", "rms_norm_eps", "hidden_act"]
    config = {key: config[key] for key in keys}
    rope = config.pop("rope_parameters")
    config |= {"model_type": "kimi_k2", "draft_vocab_size": VOCABULARY}
    config |= {"rope_theta": rope.pop("rope_theta")}
    config |= {"rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    target = load_file(drafter.with_name("deepseek") / "model.safetensors")
    del tensors["d2t"]
    tensors["lm_head.weight"] = 1.1 * target["lm_head.weight"]
    tensors["embed_tokens.weight"] = target["model.embed_tokens.weight"]
    if eagle31:
        config |= {"fc_norm": True, "norm_output": True}
        tensors |= {f"fc_norm.{n}.weight": torch.linspace(0.5, 1.5, HIDDEN) for n in range(3)}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _add_mtp_head(target):
    """A copy of the last layer, which drafts with the target's LM head and so with `LIVELY`."""
    file, count = target / "model.safetensors", SHAPE["num_hidden_layers"]
    tensors, last = load_file(file), f"model.layers.{count - 1}."
    head = {n.removeprefix(last): t.clone() for n, t in tensors.items() if n.startswith(last)}
    head["eh_proj.weight"] = 0.1 * torch.randn(HIDDEN, 2 * HIDDEN)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        head[f"{norm}.weight"] = 0.5 + torch.rand(HIDDEN)
    tensors |= {f"model.layers.{count}.{name}": tensor for name, tensor in head.items()}
    save_file(tensors, file, {"format": "pt"})
    return target


def deepseek_mtp(folder):
    """DeepSeek-V3 with its own MTP head."""
    config = DeepseekV3Config(**SHAPE, **MLA, **EXPERTS, num_nextn_predict_layers=1)
    return _add_mtp_head(_write_target(folder / "deepseek-mtp", config))


def glm_mtp(folder, shares=True):
    """GLM-5: sparse attention, and an MTP head whose draft steps may share one choice of keys."""
    mla = MLA | {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
    head = {"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": shares}
    config = GlmMoeDsaConfig(**SHAPE, **mla, **EXPERTS, **INDEXER, **head, rms_norm_eps=1e-6)
    return _add_mtp_head(_write_target(folder / "glm-mtp", config))


if __name__ == "__main__":
    print(*llama(Path(sys.argv[1])))


# By name, what writes a target and its drafter. GLM drafts with its own head.
WITH_DRAFTERS = {
    "llama": llama,
    "deepseek": deepseek,
    "glm": lambda folder: (glm_mtp(folder), None),
}
