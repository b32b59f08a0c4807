"""Every kernel, and the shapes at which they are benchmarked."""

from dataclasses import replace

from .. import accept, draft_pick, norm_concat, rope_store, sample
from . import drafter_cases
from .kernel import Kernel, Shape

PLAIN_KERNELS = (sample.KERNEL,)
KERNELS: tuple[Kernel, ...] = (
    *PLAIN_KERNELS,
    accept.VERIFY,
    replace(draft_pick.KERNEL, hard_cases=drafter_cases.picks),
    replace(norm_concat.KERNEL, hard_cases=drafter_cases.norms),
    replace(rope_store.KERNEL, hard_cases=drafter_cases.stores),
)

# Vocabularies and widths are the targets'. The drafters are Llama-style, with the first two split
# over 8 ranks: TorchSpec's for Kimi, and assumed ones with a reduced vocabulary for the others.
SHAPES = (
    Shape("kimi-k2.5", 163_840, 163_840, hidden=7168, kv_heads=8, head_dim=128),
    Shape("glm-5", 154_880, 32_000, hidden=6144, kv_heads=8, head_dim=128),
    Shape("qwen3-8b", 151_936, 32_000, hidden=4096, kv_heads=8, head_dim=128),
)
