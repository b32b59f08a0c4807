"""Drafter checkpoints, in the layout that stock SGLang loads, and the target's share in them."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from sgl_eagle.errors import SglEagleError
from sgl_eagle.models import read_config, tensor_shapes

VERSION = 1
WEIGHTS = "model.safetensors"


def target_tensor(folder: Path, name: str) -> Tensor:
    """One tensor of the target, read alone. A multimodal model puts a prefix on its name."""
    if name == "lm_head.weight" and read_config(folder).get("tie_word_embeddings"):
        name = "model.embed_tokens.weight"
    for file in sorted(folder.glob("model*.safetensors")):
        for key in tensor_shapes(file):
            if key == name or key.endswith(f".{name}") or key.endswith(f"language_{name}"):
                with safe_open(file, "pt") as tensors:
                    tensor = tensors.get_tensor(key)
                if not tensor.is_floating_point() or tensor.element_size() < 2:
                    raise SglEagleError(
                        f"{key} in {file} is quantised, and a drafter needs it plain"
                    )
                return tensor
    raise SglEagleError(f"found no tensor {name} in the safetensors files of {folder}")


def drafter_config(target: dict[str, Any], layers: list[int], vocabulary: int) -> dict[str, Any]:
    """One Llama layer as wide as the target."""
    hidden, heads = target["hidden_size"], target["num_attention_heads"]
    latent = "kv_lora_rank" in target  # An MLA target's head sizes say nothing about a Llama layer.
    rope = target.get("rope_parameters") or target
    return {
        "sgl_eagle_version": VERSION,
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": target.get("intermediate_size") or 3 * hidden,
        "hidden_act": "silu",
        "num_attention_heads": heads,
        "num_key_value_heads": min(heads, 8)
        if latent
        else target.get("num_key_value_heads", heads),
        "head_dim": 128 if latent else target.get("head_dim") or hidden // heads,
        "rms_norm_eps": target.get("rms_norm_eps", 1e-6),
        "rope_theta": rope.get("rope_theta", 10000.0),
        "max_position_embeddings": target["max_position_embeddings"],
        "vocab_size": target["vocab_size"],
        "draft_vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "fc_norm": True,
        "eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": layers},
    }


def write_checkpoint(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Each file appears whole, and the config last."""
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / ".partial"
    save_file({name: t.contiguous() for name, t in tensors.items()}, partial, {"format": "pt"})
    partial.chmod(0o644)
    partial.replace(folder / WEIGHTS)
    partial.write_text(json.dumps(config, indent=2) + "\n")
    partial.replace(folder / "config.json")
