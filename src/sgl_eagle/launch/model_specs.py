"""What a launch depends on in a model, read from its small files."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgl_eagle.checkpoint.layouts import architecture, section
from sgl_eagle.common.models import read_config

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
# Bytes a weight. Four-bit formats keep two bytes of scales for 32 weights.
_BYTES = {"INT4": 0.5625, "NVFP4": 0.5625, "MXFP4": 0.5625, "FP8": 1.0, "INT8": 1.0}


@dataclass(frozen=True)
class ModelSpec:
    """None means that the files do not say."""

    architecture: str | None = None
    quantization: str | None = None
    # "dense", "mla", or "sparse" for MLA with DeepSeek's sparse attention.
    attention: str = "dense"
    heads: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    # In bytes, once loaded.
    weights: int | None = None

    def splits_over(self, ranks: int) -> bool:
        """KV heads are shared out, or else repeated."""
        kv_heads = self.kv_heads or 1
        return (self.heads or ranks) % ranks == 0 and 0 in (kv_heads % ranks, ranks % kv_heads)


def _json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, *_MALFORMED):
        return {**json.loads(path.read_bytes())}
    return {}


def _size(config: dict[str, Any], *names: str) -> int:
    """The first that the config has, or 0."""
    return next((n for n in map(config.get, names) if type(n) is int and n > 0), 0)


def _quantization(folder: Path, config: dict[str, Any]) -> str | None:
    scheme = section(config, "quantization_config") or _json(folder / "hf_quant_config.json")
    if not scheme:
        return None
    scheme = scheme | section(scheme, "quantization")
    weights = section(section(section(scheme, "config_groups"), "group_0"), "weights")
    named = " ".join(str(scheme.get(key)) for key in ("quant_algo", "quant_method", "format"))
    for name in _BYTES:
        if name in named.upper():
            return name
    if bits := _size(scheme | weights, "num_bits", "bits"):
        return f"{'FP' if weights.get('type') == 'float' else 'INT'}{bits}"
    return "quantised"


def _head_size(config: dict[str, Any]) -> int:
    heads = _size(config, "num_attention_heads")
    return _size(config, "head_dim") or (heads and _size(config, "hidden_size") // heads)


def _estimate(config: dict[str, Any], quantization: str | None) -> int:
    """From the shapes. A quantised mixture of experts is taken to keep the rest in 16 bits."""
    width, layers = config["hidden_size"] + 0, config["num_hidden_layers"] + 0
    heads = config["num_attention_heads"] + 0
    if latent := _size(config, "kv_lora_rank"):
        plain, rotary, value = (config[f"{k}_head_dim"] + 0 for k in ("qk_nope", "qk_rope", "v"))
        query = _size(config, "q_lora_rank")
        attention = width * (query + latent + rotary + heads * value)
        attention += heads * ((query or width) * (plain + rotary) + latent * (plain + value))
    else:
        kv_heads = _size(config, "num_key_value_heads") or heads
        attention = 2 * width * _head_size(config) * (heads + kv_heads)
    count = _size(config, "n_routed_experts", "num_experts", "num_local_experts")
    routed = layers - _size(config, "first_k_dense_replace") if count else 0
    expert = 3 * width * _size(config, "moe_intermediate_size", "intermediate_size")
    rest = layers * attention + routed * expert * _size(config, "n_shared_experts")
    rest += (layers - routed) * 3 * width * _size(config, "intermediate_size")
    each = _BYTES[quantization] if quantization else 2
    tables = (1 if config.get("tie_word_embeddings") else 2) * width * _size(config, "vocab_size")
    return int(routed * count * expert * each + rest * (2 if count else each) + 2 * tables)


def _weights(folder: Path, config: dict[str, Any], quantization: str | None) -> int | None:
    index = section(_json(folder / "model.safetensors.index.json"), "metadata")
    if stored := _size(index, "total_size"):
        # SGLang serves float32 weights in 16 bits.
        wide = "float32" in (config.get("dtype"), config.get("torch_dtype")) and not quantization
        return stored // 2 if wide else stored
    with contextlib.suppress(*_MALFORMED):
        return _estimate(config, quantization)
    return None


def read_model_spec(folder: Path | None) -> ModelSpec:
    if folder is None or not (folder / "config.json").is_file():
        return ModelSpec()
    config = read_config(folder)
    config |= section(config, "transformer_layer_config")  # A drafter from speculators.
    quantization = _quantization(folder, config)
    latent = "mla" if config.get("kv_lora_rank") else "dense"
    return ModelSpec(
        architecture=architecture(read_config(folder, outer=True)),
        quantization=quantization,
        attention="sparse" if latent == "mla" and config.get("index_topk") else latent,
        heads=_size(config, "num_attention_heads") or None,
        kv_heads=_size(config, "num_key_value_heads") or None,
        head_size=_head_size(config) or None,
        weights=_weights(folder, config, quantization),
    )
