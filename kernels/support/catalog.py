"""Every kernel, and the shapes at which they are benchmarked."""

from .. import accept, draft_pick, norm_concat, rope_store, sample
from .kernel import Kernel, Shape

# What a server with no drafter launches.
PLAIN_KERNELS = (sample.KERNEL,)
KERNELS: tuple[Kernel, ...] = (
    *PLAIN_KERNELS,
    accept.VERIFY,
    draft_pick.KERNEL,
    norm_concat.KERNEL,
    rope_store.KERNEL,
)

# Vocabulary and hidden sizes are the targets'. The drafters are Llama-style, the first two at
# TP 8: TorchSpec's for Kimi, and assumed ones with a reduced vocabulary for the others.
SHAPES = (
    Shape("kimi-k2.5", 163_840, 163_840, hidden=7168, kv_heads=8, head_dim=128),
    Shape("glm-5", 154_880, 32_000, hidden=6144, kv_heads=8, head_dim=128),
    Shape("qwen3-8b", 151_936, 32_000, hidden=4096, kv_heads=8, head_dim=128),
)
