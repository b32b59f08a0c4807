"""Every kernel, and the shapes at which they are benchmarked."""

import torch

from .. import accept, copy_drafts, draft_pick, norm_concat, rope_store, sample, verify_attention
from .kernel import Kernel, MlaShape, Shape

# What a server with no drafter launches.
PLAIN_KERNELS = (sample.KERNEL,)
# What any server with a drafter launches. Their references can serve in their place.
DRAFTING_KERNELS = (
    *PLAIN_KERNELS,
    accept.VERIFY,
    draft_pick.KERNEL,
    norm_concat.KERNEL,
    rope_store.KERNEL,
)
KERNELS: tuple[Kernel, ...] = (*DRAFTING_KERNELS, verify_attention.KERNEL, copy_drafts.KERNEL)

# 64 heads at TP 8, with either kind of cache.
_MLA_BF16, _MLA_FP8 = (
    MlaShape(heads=8, latent_dim=512, rope_dim=64, cache_dtype=dtype, context=16_000)
    for dtype in (torch.bfloat16, torch.float8_e4m3fn)
)

# Vocabulary and hidden sizes are the targets'. The drafters are Llama-style, the first two at
# TP 8: TorchSpec's for Kimi, and assumed ones with a reduced vocabulary for the others.
SHAPES = (
    Shape("kimi-k2.5", 163_840, 163_840, hidden=7168, kv_heads=8, head_dim=128, mla=_MLA_BF16),
    Shape("glm-5", 154_880, 32_000, hidden=6144, kv_heads=8, head_dim=128, mla=_MLA_FP8),
    Shape("qwen3-8b", 151_936, 32_000, hidden=4096, kv_heads=8, head_dim=128),
)
