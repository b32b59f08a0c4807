"""Launch profiles: what SGLang's defaults get wrong on a GPU, and where.

A rule applies when each fact in `when` has one of the listed values; `profiles.py` works out the
facts. For each setting, the first rule that applies is used. Paths are under `sglang/srt/`.
"""

from dataclasses import dataclass

# By architecture: the family, and the least weights that its released models have, in GB.
FAMILIES = {
    "KimiK25ForConditionalGeneration": ("Kimi-K2.5", 500),
    "GlmMoeDsaForCausalLM": ("GLM-5", 400),
    "Qwen3ForCausalLM": ("Qwen3", 0),
    "Qwen3MoeForCausalLM": ("Qwen3", 0),
}
# Flags with which the user has placed the model on GPUs, or has changed what the GPUs must hold.
PLACEMENT_FLAGS = (
    *("--pp-size", "--dp-size", "--nnodes", "--base-gpu-id", "--gpu-id-step"),
    *("--cpu-offload-gb", "--offload-group-size", "--kt-weight-path"),
)
BACKEND_FLAGS = ("--attention-backend", "--prefill-attention-backend", "--decode-attention-backend")
DRAFT_BACKEND = "--speculative-draft-attention-backend"
_SM100 = (100, 103)


@dataclass(frozen=True)
class Rule:
    # A flag, or an environment variable.
    name: str
    # None for a switch. The value and the reason may name facts, as in {fitting_tp}.
    value: str | None
    when: dict[str, tuple[object, ...]]
    reason: str
    source: str
    # Other flags and variables that turn the rule off when the user sets them.
    overridden_by: tuple[str, ...] = ()


# The rules for the TP size are applied first, as the others depend on it.
TP_RULES = (
    Rule(
        "--tp-size",
        "8",
        {"family": ("Kimi-K2.5", "GLM-5"), "node": ("rtx-pro-6000x8", "b200x8")},
        "The weights need most of the node, and what is left of each GPU holds the KV cache.",
        "arg_groups/fields/parallel.py: tp_size",
        PLACEMENT_FLAGS,
    ),
    Rule(
        "--tp-size",
        "{fitting_tp}",
        {"fitting_tp": (2, 4, 8, 16)},
        "About {weights_gb} GB of weights do not fit one GPU beside a KV cache.",
        "arg_groups/fields/parallel.py: tp_size",
        PLACEMENT_FLAGS,
    ),
)

RULES = (
    Rule(
        "--mem-fraction-static",
        "0.85",
        {"family": ("Kimi-K2.5",), "node": ("rtx-pro-6000x8",), "tp": (8,)},
        "SGLang reserves room for the vision encoder and arrives at 0.77, which the weights fill.",
        "arg_groups/memory_hook.py: adjust_mem_fraction_for_vlm",
    ),
    Rule(
        "--max-running-requests",
        "128",
        {"family": ("Kimi-K2.5",), "node": ("rtx-pro-6000x8",), "tp": (8,)},
        "The KV cache holds only about 100,000 tokens here. The default of 2,048 requests would "
        "spend 2 GB of each GPU on their token table, and more on graphs for batches of up to 512.",
        "mem_cache/kv_cache_configurator.py: resolve_max_num_reqs",
    ),
    Rule(
        "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE",
        "1",
        {"sm": (120,), "link": ("PCIE",), "tp": (4, 8), "nodes": (1,)},
        "Without NVLink, every all-reduce falls back to NCCL. With FlashInfer's PCIe kernels, "
        "SGLang measured 13.6 ms a token in place of 21.1 on 8 such GPUs.",
        "distributed/device_communicators/pcie_ipc_ar.py",
        ("--disable-custom-all-reduce", "NCCL_P2P_DISABLE"),
    ),
    Rule(
        "--enable-p2p-check",
        None,
        {"link": ("PCIE", "HOST"), "tp": (2,), "nodes": (1,)},
        "On two PCIe GPUs SGLang uses its own all-reduce, and assumes that peer-to-peer works.",
        "distributed/bootstrap.py: monkey_patch_p2p_access_check",
        ("--disable-custom-all-reduce",),
    ),
    Rule(
        DRAFT_BACKEND,
        "trtllm_mha",
        {"drafter": ("dense",), "inherits": ("mla", "sparse"), "sm": _SM100, "trtllm": (True,)},
        "The drafter would inherit a backend that runs only MLA. This is SGLang's own choice for "
        "such layers on this GPU.",
        "speculative/draft_utils.py: DraftBackendFactory",
    ),
    Rule(
        DRAFT_BACKEND,
        "flashinfer",
        {"drafter": ("dense",), "inherits": ("mla", "sparse")},
        "The drafter would inherit a backend that runs only MLA.",
        "speculative/draft_utils.py: DraftBackendFactory",
    ),
    Rule(
        DRAFT_BACKEND,
        "triton",
        {"drafter": ("mla",), "inherits": ("sparse",)},
        "The drafter would inherit sparse attention, and has no indexer for it.",
        "speculative/draft_utils.py: DraftBackendFactory",
    ),
    Rule(
        "--speculative-eagle-topk",
        "1",
        {"dense_drafts": (True,), "attention": ("dense",), "sm": _SM100, "trtllm": (True,)},
        "Unless it is told that drafts are chains, SGLang moves the target from trtllm_mha to "
        "flashinfer, so speculation would change the attention kernels.",
        "arg_groups/model_override_base.py: get_default_attn_backend",
        BACKEND_FLAGS,
    ),
    Rule(
        "--speculative-draft-model-quantization",
        "unquant",
        {"drafter_quantized": (False,), "quantization_flag": (True,)},
        "The drafter is not quantised, and would inherit the target's --quantization.",
        "arg_groups/serving_hook.py: handle_missing_default_values",
    ),
)
