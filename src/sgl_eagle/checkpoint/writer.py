"""Drafter checkpoints, in the layout that stock SGLang loads, and the target's share in them."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from sgl_eagle.checkpoint.check import VERSION
from sgl_eagle.checkpoint.vocabulary import HEAD
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.models import Model, read_config, tensor_shapes

WEIGHTS = "model.safetensors"
TARGET_EMBEDDING, TARGET_NORM = "model.embed_tokens.weight", "model.norm.weight"


def _is_named(key: str, name: str) -> bool:
    """A multimodal model puts a prefix on a tensor's name."""
    return key == name or key.endswith((f".{name}", f"language_{name}"))


def fetch_shared_tensors(model: Model) -> Path:
    """The target's folder. Of a sharded model on the hub, only the shards that a drafter needs."""
    folder = model.fetch(weights=False)
    index = folder / "model.safetensors.index.json"
    if Path(model.name).expanduser().is_dir() or not index.is_file():
        return model.fetch()
    import huggingface_hub

    try:
        shards = json.loads(index.read_bytes())["weight_map"]
        shared = (TARGET_EMBEDDING, TARGET_NORM, HEAD)
        for file in {shards[key] for key in shards for name in shared if _is_named(key, name)}:
            # A snapshot's folder is named after its commit.
            huggingface_hub.hf_hub_download(model.name, file, revision=folder.name)
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise SglEagleError(
            f"cannot fetch the head and embedding of {model.name}: {error}"
        ) from None
    return folder


def target_tensor(folder: Path, name: str) -> Tensor:
    """One tensor of the target, read alone."""
    if name == HEAD and read_config(folder).get("tie_word_embeddings"):
        name = TARGET_EMBEDDING
    for file in sorted(folder.glob("model*.safetensors")):
        for key in tensor_shapes(file):
            if _is_named(key, name):
                with safe_open(file, "pt") as tensors:
                    tensor = tensors.get_tensor(key)
                if not tensor.is_floating_point() or tensor.element_size() < 2:
                    raise SglEagleError(
                        f"{key} in {file} is quantised, and a drafter needs it plain"
                    )
                return tensor
    raise SglEagleError(f"found no tensor {name} in the safetensors files of {folder}")


def model_type(hidden: int, heads: int) -> str:
    """transformers refuses a Llama whose heads do not divide it. SGLang builds one from either."""
    return "qwen3" if hidden % heads else "llama"


def drafter_config(target: dict[str, Any], layers: list[int], vocabulary: int) -> dict[str, Any]:
    """One Llama layer as wide as the target."""
    hidden, heads = target["hidden_size"], target["num_attention_heads"]
    latent = "kv_lora_rank" in target  # An MLA target's head sizes say nothing about a Llama layer.
    half = (target.get("dtype") or target.get("torch_dtype")) == "float16"
    rope = target.get("rope_parameters") or target
    return {
        "sgl_eagle_version": VERSION,
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": model_type(hidden, heads),
        # It shares the target's embedding, so it must run in the target's type.
        "dtype": "float16" if half else "bfloat16",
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
    weights = save({name: t.contiguous() for name, t in tensors.items()}, {"format": "pt"})
    files = {WEIGHTS: weights, "config.json": json.dumps(config, indent=2).encode() + b"\n"}
    for name, content in files.items():
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / name)
