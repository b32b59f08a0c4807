"""SGLang's settings on a CPU, where its defaults assume AMX kernels and a machine to itself."""

import logging
import os
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase

from sgl_eagle.common.draft_shape import COPY_ALGORITHM
from sgl_eagle.runtime.adapter import BEFORE_1

logger = logging.getLogger(__name__)

# SGLang would fill most of the machine's memory with KV cache. --max-total-tokens overrides this.
KV_BYTES = 768 << 20
KV_TOKENS = range(8192, 65536 + 1)
# A padded row costs a CPU as much as a real one, so the sizes are close together.
GRAPH_SIZES = (*range(1, 9), *range(10, 17, 2), *range(20, 33, 4), *range(40, 65, 8))


def _kv_tokens(model: Any) -> int:
    per_layer = 2 * model.get_total_num_kv_heads() * model.head_dim * model.dtype.itemsize
    tokens = KV_BYTES // (per_layer * model.num_hidden_layers)
    return min(max(tokens, KV_TOKENS[0]), KV_TOKENS[-1])


def resolve_cpu_settings(server_args: Any) -> None:
    """Runs first in SGLang's argument resolution. What the user set is kept."""
    given = resolving_view(server_args)
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    # Triton's interpreter can run a GPU's attention backend, which is of use only to test that.
    interpreted = ["triton"] if is_interpreted and not BEFORE_1 else []
    if given.attention_backend not in (None, "torch_native", *interpreted):
        raise ValueError(
            f"--attention-backend {given.attention_backend} does not run on the CPU backend. "
            "Leave the flag out."
        )
    algorithm = (given.speculative_algorithm or "EAGLE").upper()
    if algorithm not in ("EAGLE", "EAGLE3", "NEXTN", COPY_ALGORITHM):
        raise ValueError(
            f"--speculative-algorithm {given.speculative_algorithm} needs a GPU. "
            "The CPU backend runs EAGLE3, EAGLE and --drafter copy."
        )
    if given.eagle_kernels == "triton" and not is_interpreted:
        raise ValueError("--kernels triton needs a GPU, or TRITON_INTERPRET=1 to test on a CPU.")
    if BEFORE_1 and given.cpu_overlap_schedule:
        raise ValueError("--cpu-overlap-schedule needs SGLang 1.0.1.")
    logger.info("Running on the CPU, with sgl-eagle's portable backend.")
    declare_resolution(
        server_args,
        __name__,
        # With the name torch_native, SGLang launches no Triton kernel.
        attention_backend=given.attention_backend or "torch_native",
        # Half precision rounds differently by batch shape, so speculation would change outputs.
        dtype="float32" if given.dtype == "auto" else given.dtype,
        disable_custom_all_reduce=True,
        disable_hybrid_swa_memory=True,
        # With no device to overlap with, the overlap scheduler only delays each result by a step.
        disable_overlap_schedule=given.disable_overlap_schedule or not given.cpu_overlap_schedule,
        # A spinning scheduler takes a core from the model.
        sleep_on_idle=True,
    )
    if given.max_total_tokens is None:
        tokens = _kv_tokens(model_config_of(server_args))
        declare_resolution(server_args, __name__, max_total_tokens=tokens)
    # SGLang's compiled KV copy would need a C++ compiler, as would torch.compile below.
    os.environ["SGLANG_NATIVE_MOVE_KV_CACHE"] = "1"
    # A step reads every weight once, so with small pages it keeps missing the TLB. `serve` sets
    # this itself. Here it reaches the processes that SGLang's own launcher spawns.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    if not given.enable_torch_compile:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"


def resolve_cpu_graphs(server_args: Any) -> None:
    """Runs once SGLang has gathered the graph flags. A CPU captures no prefill."""
    given = resolving_view(server_args)
    config = with_phase(given.cuda_graph_config, Phase.PREFILL, backend=Backend.DISABLED)
    if model_config_of(server_args).is_encoder_decoder:  # SGLang's loop reads lengths on the host.
        config = with_phase(config, Phase.DECODE, backend=Backend.DISABLED)
    if config.decode.bs is None:
        max_bs = config.decode.max_bs or GRAPH_SIZES[-1]
        sizes = range(1, max_bs) if given.disable_cuda_graph_padding else GRAPH_SIZES
        config = with_phase(config, Phase.DECODE, bs=[*(n for n in sizes if n < max_bs), max_bs])
    declare_resolution(server_args, __name__, cuda_graph_config=config)
