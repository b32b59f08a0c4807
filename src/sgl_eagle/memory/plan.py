"""The memory plan: how SGLang will divide one GPU, worked out as it sizes its KV cache."""

import math
from dataclasses import dataclass, replace

from sgl_eagle.memory.model_specs import ModelSpec
from sgl_eagle.memory.speculation import GIB, Footprint, Serving, Speculation, default_request_limit

# What the driver, CUDA's context and NCCL take before the weights are loaded.
CONTEXT_BYTES = int(1.6 * GIB)
# A vision encoder of the usual 400 million parameters, little of which is split, and its cache.
_VISION_BYTES = int(0.6 * GIB)


@dataclass(frozen=True)
class Pools:
    """The settings by which SGLang sizes its pools."""

    # One GPU's, in bytes.
    memory: int
    fraction: float
    tp_size: int
    pp_size: int
    # Bytes of a cached value, for the target and the drafter.
    cache_bytes: float
    drafter_cache_bytes: float
    max_tokens: int | None
    request_limit_given: bool


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes, on one GPU. The parts add up to `total`."""

    total: int
    weights: int
    # Its weights and its KV cache.
    drafter: int
    kv_cache: int
    kv_tokens: int
    speculation: Footprint
    # CUDA's context, the table of each request's KV slots, and plain decoding's buffers.
    runtime: int

    @property
    def free(self) -> int:
        """For activations, and for the graphs that plain serving has too."""
        taken = self.weights + self.drafter + self.kv_cache + self.speculation.total + self.runtime
        return self.total - taken


def weights_per_gpu(serving: Serving, pools: Pools) -> int:
    model = serving.model
    copies = model.parts.extra_copies(pools.tp_size, serving.ranks) if model.parts else 0
    return ((model.weights or 0) + copies) // (pools.tp_size * pools.pp_size)


def _layer_cache(model: ModelSpec, serving: Serving, each: float) -> float:
    """The bytes that one layer caches for a token."""
    if not model.latent_size:
        heads = math.ceil((model.kv_heads or model.heads or 0) / serving.ranks)
        return 2 * heads * (model.head_size or 0) * each
    if model.attention != "sparse":
        return (model.latent_size + model.rope_size) * each
    # FP8 values come with a float32 scale for each 128.
    index = model.index_size + model.index_size // 32
    if each == 1 and not serving.trtllm_sparse:  # Its RoPE key stays in 16 bits.
        return index + model.latent_size + model.latent_size // 32 + 2 * model.rope_size
    return index + (model.latent_size + model.rope_size) * each


def _drafter_weights(speculation: Speculation, ranks: int) -> tuple[int, int]:
    """What it keeps, and what it loads and then swaps for the target's embedding or LM head."""
    drafter, target = speculation.drafter, speculation.target.model.parts
    if drafter is None:
        if target is None:
            return 0, 0
        kept = target.mtp_head + target.mtp_head_replicated * (ranks - 1)
        return kept // ranks, 2 * target.embedding // ranks
    ranks = speculation.target.ranks  # Under attention DP, each group has a drafter of its own.
    if (parts := drafter.parts) is None:
        return (drafter.weights or 0) // ranks, 0
    # The config has no word of EAGLE-3's projection of three states, or of its wider attention.
    fc = 3 * 2 * drafter.hidden**2 if speculation.is_eagle3 else 0
    whole = 2 * parts.replicated + (0 if drafter.latent_size else fc)
    split = parts.total - parts.replicated - 2 * parts.embedding
    if drafter.latent_size:
        split += fc
    elif speculation.is_eagle3:
        heads = (drafter.heads or 0) + 2 * (drafter.kv_heads or drafter.heads or 0)
        split += 2 * drafter.hidden * heads * (drafter.head_size or 0)
        whole += 4 * speculation.target.context * (drafter.head_size or 0)  # RoPE's table
    head = 2 * drafter.hidden * drafter.draft_vocabulary
    return whole + (max(split, 0) + head) // ranks, parts.embedding // ranks


def plan_memory(
    serving: Serving, speculation: Speculation | None, pools: Pools, drafted_batch: int
) -> MemoryPlan:
    model = serving.model
    weights = weights_per_gpu(serving, pools) + _VISION_BYTES * model.multimodal
    layer = _layer_cache(model, serving, pools.cache_bytes)
    layers = math.ceil(model.cached_layers / pools.pp_size)
    kept = swapped = drafter_layers = 0
    drafter_layer = 0.0
    if speculation is not None and speculation.has_drafter:
        kept, swapped = _drafter_weights(speculation, pools.tp_size)
        drafter = speculation.drafter or replace(model, layers=1)
        drafter_layers, each = drafter.layers, pools.drafter_cache_bytes
        drafter_layer = _layer_cache(drafter, serving, each)

    room = (pools.memory - CONTEXT_BYTES) * pools.fraction - weights - kept - swapped
    # SGLang prices a drafter's layer as one of the target's, though it may cache far more.
    tokens = max(int(room / (layer * (layers + drafter_layers))), 0)
    tokens = min(tokens, pools.max_tokens or tokens) // serving.page_size * serving.page_size

    requests = serving.request_limit
    if not pools.request_limit_given:
        requests = default_request_limit(tokens, serving.context)
    footprint = Footprint(0, 0)
    if speculation is not None:
        if not speculation.switches:
            requests = min(requests, drafted_batch)
        footprint = speculation.footprint(drafted_batch)
    serving = replace(serving, request_limit=requests)
    table = min(requests, tokens // 2) * serving.context * 4
    return MemoryPlan(
        total=pools.memory,
        weights=weights,
        drafter=int(kept + tokens * drafter_layers * drafter_layer),
        kv_cache=int(tokens * layers * layer),
        kv_tokens=tokens,
        speculation=footprint,
        runtime=CONTEXT_BYTES + table + serving.plain_buffers,
    )
