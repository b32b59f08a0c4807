"""What a launch depends on in a model, read from its small files."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgl_eagle.checkpoint.layouts import architecture, section
from sgl_eagle.common.models import read_config

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
# Bytes per parameter. Four-bit formats keep two bytes of scales for 32 weights.
_BYTES_PER_PARAMETER = {"INT4": 0.5625, "NVFP4": 0.5625, "MXFP4": 0.5625, "FP8": 1.0, "INT8": 1.0}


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
        """Whether this TP size works. KV heads are either sharded or replicated."""
        kv_heads = self.kv_heads or 1
        return (self.heads or ranks) % ranks == 0 and 0 in (kv_heads % ranks, ranks % kv_heads)


def _json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, *_MALFORMED):
        return {**json.loads(path.read_bytes())}
    return {}


def _size(config: dict[str, Any], *names: str) -> int:
    """The first of these sizes that the config has, or 0."""
    return next((n for n in map(config.get, names) if type(n) is int and n > 0), 0)


def _quantization(folder: Path, config: dict[str, Any]) -> str | None:
    scheme = section(config, "quantization_config") or _json(folder / "hf_quant_config.json")
    if not scheme:
        return None
    scheme = scheme | section(scheme, "quantization")
    weights = section(section(section(scheme, "config_groups"), "group_0"), "weights")
    named = " ".join(str(scheme.get(key)) for key in ("quant_algo", "quant_method", "format"))
    for name in _BYTES_PER_PARAMETER:
        if name in named.upper():
            return name
    if bits := _size(scheme | weights, "num_bits", "bits"):
        return f"{'FP' if weights.get('type') == 'float' else 'INT'}{bits}"
    return "quantised"


def _head_size(config: dict[str, Any]) -> int:
    heads = _size(config, "num_attention_heads")
    return _size(config, "head_dim") or (heads and _size(config, "hidden_size") // heads)


def _estimate_weights(config: dict[str, Any], quantization: str | None) -> int:
    """Bytes, from the shapes. In a quantised MoE, only the routed experts count as quantised."""
    # Adding 0 makes a size that is not a number raise, where `*` would repeat a string.
    hidden, layers = config["hidden_size"] + 0, config["num_hidden_layers"] + 0
    heads = config["num_attention_heads"] + 0
    if kv_rank := _size(config, "kv_lora_rank"):
        nope, rope, value = (config[f"{k}_head_dim"] + 0 for k in ("qk_nope", "qk_rope", "v"))
        q_rank = _size(config, "q_lora_rank")
        attention = hidden * (q_rank + kv_rank + rope + heads * value)
        attention += heads * ((q_rank or hidden) * (nope + rope) + kv_rank * (nope + value))
    else:
        kv_heads = _size(config, "num_key_value_heads") or heads
        attention = 2 * hidden * _head_size(config) * (heads + kv_heads)
    experts = _size(config, "n_routed_experts", "num_experts", "num_local_experts")
    moe_layers = layers - _size(config, "first_k_dense_replace") if experts else 0
    expert = 3 * hidden * _size(config, "moe_intermediate_size", "intermediate_size")
    routed = moe_layers * experts * expert
    dense = layers * attention + moe_layers * expert * _size(config, "n_shared_experts")
    dense += (layers - moe_layers) * 3 * hidden * _size(config, "intermediate_size")
    tables = 1 if config.get("tie_word_embeddings") else 2
    embeddings = tables * hidden * _size(config, "vocab_size")
    each = _BYTES_PER_PARAMETER[quantization] if quantization else 2
    return int(routed * each + dense * (2 if experts else each) + 2 * embeddings)


def _weights(folder: Path, config: dict[str, Any], quantization: str | None) -> int | None:
    index = section(_json(folder / "model.safetensors.index.json"), "metadata")
    if stored := _size(index, "total_size"):
        # SGLang serves float32 weights in 16 bits.
        fp32 = "float32" in (config.get("dtype"), config.get("torch_dtype")) and not quantization
        return stored // 2 if fp32 else stored
    with contextlib.suppress(*_MALFORMED):
        return _estimate_weights(config, quantization)
    return None


def read_model_spec(folder: Path | None) -> ModelSpec:
    if folder is None or not (folder / "config.json").is_file():
        return ModelSpec()
    config = read_config(folder)
    config |= section(config, "transformer_layer_config")  # A drafter from speculators.
    quantization = _quantization(folder, config)
    attention = "mla" if config.get("kv_lora_rank") else "dense"
    return ModelSpec(
        architecture=architecture(read_config(folder, outer=True)),
        quantization=quantization,
        attention="sparse" if attention == "mla" and config.get("index_topk") else attention,
        heads=_size(config, "num_attention_heads") or None,
        kv_heads=_size(config, "num_key_value_heads") or None,
        head_size=_head_size(config) or None,
        weights=_weights(folder, config, quantization),
    )
