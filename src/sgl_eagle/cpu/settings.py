"""SGLang's settings on a CPU, where its defaults assume AMX kernels and a machine to itself."""

import logging
import os
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

logger = logging.getLogger(__name__)

# SGLang would fill most of the machine's memory with KV cache. --max-total-tokens overrides this.
KV_BYTES = 768 << 20
KV_TOKENS = range(8192, 65536 + 1)


def _kv_tokens(model: Any) -> int:
    per_layer = 2 * model.get_total_num_kv_heads() * model.head_dim * model.dtype.itemsize
    tokens = KV_BYTES // (per_layer * model.num_hidden_layers)
    return min(max(tokens, KV_TOKENS[0]), KV_TOKENS[-1])


def resolve_cpu_settings(server_args: Any) -> None:
    """Runs first in SGLang's argument resolution. What the user set is kept."""
    given = resolving_view(server_args)
    if given.attention_backend not in (None, "torch_native"):
        raise ValueError(
            f"--attention-backend {given.attention_backend} does not run on the CPU backend. "
            "Leave the flag out."
        )
    if (given.speculative_algorithm or "EAGLE").upper() not in ("EAGLE", "EAGLE3", "NEXTN"):
        raise ValueError(
            f"--speculative-algorithm {given.speculative_algorithm} needs a GPU. "
            "The CPU backend runs EAGLE3 and EAGLE."
        )
    if given.eagle_kernels == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("--kernels triton needs a GPU, or TRITON_INTERPRET=1 to test on a CPU.")
    logger.info("Running on the CPU, with sgl-eagle's portable backend.")
    declare_resolution(
        server_args,
        __name__,
        # SGLang launches no Triton kernel and captures no graph under this backend's name.
        attention_backend="torch_native",
        # Half precision rounds differently by batch shape, so speculation would change outputs.
        dtype="float32" if given.dtype == "auto" else given.dtype,
        disable_custom_all_reduce=True,
        disable_hybrid_swa_memory=True,
        # There is no device to overlap with, and a spinning scheduler takes a core from the model.
        disable_overlap_schedule=True,
        sleep_on_idle=True,
    )
    if given.max_total_tokens is None:
        tokens = _kv_tokens(model_config_of(server_args))
        declare_resolution(server_args, __name__, max_total_tokens=tokens)
    # The scheduler processes inherit these. SGLang's compiled helpers would need a C++ compiler.
    os.environ["SGLANG_NATIVE_MOVE_KV_CACHE"] = "1"
    # A step reads every weight once, so with small pages it keeps missing the TLB.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    if not given.enable_torch_compile:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
