"""What a launch depends on in a model, read from its small files."""

import contextlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sgl_eagle.checkpoint.layouts import architecture, rope_section, section
from sgl_eagle.common.models import SAFETENSORS_INDEX, read_config
from sgl_eagle.memory.weights import (
    BYTES_PER_PARAMETER,
    MALFORMED,
    Weights,
    head_size,
    size_of,
    weights_of,
)

_RECURRENT_KEY = re.compile(r"mamba_|ssm_|linear_(attn|conv)_|hybrid_override_pattern")
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")


@dataclass(frozen=True)
class ModelSpec:
    """None or 0 means that the files do not say."""

    architecture: str | None = None
    quantization: str | None = None
    # "dense", "mla", or "sparse" for MLA with DeepSeek's sparse attention.
    attention: str = "dense"
    heads: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    # In bytes, once loaded.
    weights: int | None = None
    # Whether that is the checkpoint's own size, and not an estimate from its config.
    is_weighed: bool = False
    # The same weights by kind, as far as the config describes them.
    parts: Weights | None = None
    hidden: int = 0
    layers: int = 0
    # Those that keep K and V for the whole context.
    cached_layers: int = 0
    vocabulary: int = 0
    draft_vocabulary: int = 0
    context: int = 0
    # What MLA caches for a token, and the sparse indexer's key.
    latent_size: int = 0
    rope_size: int = 0
    index_size: int = 0
    # Whether the checkpoint asks for an FP8 KV cache.
    fp8_cache: bool = False
    multimodal: bool = False
    # Whether some layers keep a state in place of K and V, as Mamba and linear attention do.
    recurrent: bool = False

    def splits_over(self, ranks: int) -> bool:
        """Whether this TP size works. KV heads are either sharded or replicated."""
        kv_heads = self.kv_heads or 1
        return (self.heads or ranks) % ranks == 0 and 0 in (kv_heads % ranks, ranks % kv_heads)


def _json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, *MALFORMED):
        return {**json.loads(path.read_bytes())}
    return {}


def _quantization(scheme: dict[str, Any]) -> str | None:
    if not scheme:
        return None
    weights = section(section(section(scheme, "config_groups"), "group_0"), "weights")
    named = " ".join(str(scheme.get(key)) for key in ("quant_algo", "quant_method", "format"))
    for name in BYTES_PER_PARAMETER:
        if name in named.upper():
            return name
    if bits := size_of(scheme | weights, "num_bits", "bits"):
        return f"{'FP' if weights.get('type') == 'float' else 'INT'}{bits}"
    return "quantised"


def _context(config: dict[str, Any]) -> int:
    """As SGLang has it: a RoPE factor stretches the length, unless that is already done."""
    rope, length = rope_section(config), size_of(config, "seq_length", "max_position_embeddings")
    stretched = "original_max_position_embeddings" in rope or rope.get("rope_type") == "llama3"
    factor = rope.get("factor")
    return int(length * factor) if isinstance(factor, int | float) and not stretched else length


def model_spec(outer: dict[str, Any]) -> ModelSpec:
    """From a whole config alone, in which a multimodal model nests its language model's."""
    config = outer | section(outer, "text_config")
    config |= section(config, "transformer_layer_config")  # A drafter from speculators.
    scheme = section(config, "quantization_config") or section(outer, "quantization_config")
    scheme = scheme | section(scheme, "quantization")
    quantization = _quantization(scheme)
    parts = weights_of(config, quantization)
    attention = "mla" if config.get("kv_lora_rank") else "dense"
    layers, kinds = size_of(config, "num_hidden_layers"), config.get("layer_types")
    return ModelSpec(
        architecture=architecture(outer),
        quantization=quantization,
        attention="sparse" if attention == "mla" and config.get("index_topk") else attention,
        heads=size_of(config, "num_attention_heads") or None,
        kv_heads=size_of(config, "num_key_value_heads") or None,
        head_size=head_size(config) or None,
        weights=parts.total if parts else None,
        parts=parts,
        hidden=size_of(config, "hidden_size"),
        layers=layers,
        cached_layers=(isinstance(kinds, list) and kinds.count("full_attention")) or layers,
        vocabulary=size_of(config, "vocab_size"),
        draft_vocabulary=size_of(config, "draft_vocab_size", "vocab_size"),
        context=_context(config),
        latent_size=size_of(config, "kv_lora_rank"),
        rope_size=size_of(config, "qk_rope_head_dim"),
        index_size=size_of(config, "index_head_dim"),
        fp8_cache=scheme.get("kv_cache_quant_algo") == "FP8"
        or section(scheme, "kv_cache_scheme").get("num_bits") == 8,
        multimodal="vision_config" in outer,
        recurrent=any(map(_RECURRENT_KEY.match, config))
        or (isinstance(kinds, list) and any(kind in _RECURRENT_LAYERS for kind in kinds)),
    )


def read_model_spec(folder: Path | None) -> ModelSpec:
    """The checkpoint's files, or else its index, give the size of the weights."""
    if folder is None or not (folder / "config.json").is_file():
        return ModelSpec()
    config = read_config(folder)
    scheme = {"quantization_config": _json(folder / "hf_quant_config.json")}
    spec = model_spec(scheme | read_config(folder, outer=True))
    index = _json(folder / SAFETENSORS_INDEX)
    shards = {folder / str(name) for name in section(index, "weight_map").values()}
    stored = size_of(section(index, "metadata"), "total_size")
    with contextlib.suppress(OSError):
        stored = sum(file.stat().st_size for file in shards or [folder / "model.safetensors"])
    if not stored:
        return spec
    if "float32" in (config.get("dtype"), config.get("torch_dtype")) and not spec.quantization:
        stored //= 2  # SGLang serves float32 weights in 16 bits.
    # An MTP head is stored as one more layer, which the target does not load.
    if spec.parts and any(
        f".layers.{spec.layers}." in name for name in section(index, "weight_map")
    ):
        stored = max(stored - spec.parts.mtp_head, stored // 2)
    return replace(spec, weights=stored, is_weighed=True)
