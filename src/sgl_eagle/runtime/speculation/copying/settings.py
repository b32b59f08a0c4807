"""Whether a server copies, and how wide: decided as SGLang resolves its arguments."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from sgl_eagle.common.draft_shape import COPY_ALGORITHM, wide_depths
from sgl_eagle.memory.speculation import STOCK_REQUESTS
from sgl_eagle.runtime.adapter import BEFORE_1
from sgl_eagle.runtime.speculation.budget import needs_request_limit


def _why_no_copies(given: Any) -> str | None:
    if BEFORE_1:
        return "SGLang 0.5.23"
    if given.speculative_algorithm is None:
        return "a server that does not speculate (see --drafter copy)"
    if given.speculative_algorithm not in ("EAGLE", "EAGLE3", COPY_ALGORITHM):
        return f"--speculative-algorithm {given.speculative_algorithm}"
    if given.eagle_worker == "stock":
        return "--worker stock"
    if given.enable_multi_layer_eagle:
        return "multi-layer EAGLE"
    if (given.speculative_eagle_topk or 1) > 1:
        return f"draft trees (--speculative-eagle-topk {given.speculative_eagle_topk})"
    if given.pp_size > 1:
        return f"pipeline parallelism (--pp-size {given.pp_size})"
    # The torch reference reads the whole table many times, which would cost more than it gains.
    if given.device != "cpu" and (given.eagle_kernels or given.device) not in ("triton", "cuda"):
        return "the torch kernels on a GPU (--kernels torch)"
    return None


def _why_a_drafter_is_needed(given: Any) -> str | None:
    """What SGLang supports with EAGLE, but not with an algorithm that keeps no hidden states."""
    obstacles = {
        "--copy-drafts off": given.eagle_copy_drafts == "off",
        "a draft model (--speculative-draft-model-path)": given.speculative_draft_model_path,
        "attention DP": given.attn_dp_size > 1,
        "PD disaggregation": given.disaggregation_mode != "null",
        "--enable-return-hidden-states": given.enable_return_hidden_states,
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def resolve_copy_drafts(server_args: Any) -> None:
    given = resolving_view(server_args)
    reason = _why_no_copies(given)
    if given.speculative_algorithm == COPY_ALGORITHM:
        if reason := reason or _why_a_drafter_is_needed(given):
            raise ValueError(f"--drafter copy cannot run with {reason}. Drop one of the two.")
        # SGLang applies this default only to its own algorithms.
        if given.max_running_requests is None and needs_request_limit(server_args):
            declare_resolution(server_args, __name__, max_running_requests=STOCK_REQUESTS)
    elif reason and given.eagle_copy_drafts == "on":
        raise ValueError(f"--copy-drafts on cannot run with {reason}. Drop one of the two.")
    setting = "off" if reason else given.eagle_copy_drafts or "on"
    declare_resolution(server_args, __name__, eagle_copy_drafts=setting)


def resolve_wide_depths(server_args: Any, max_width: int | None) -> None:
    """For a server under `auto`. Recurrent layers keep a state for each row of the widest round."""
    from sglang.srt.configs.hybrid_arch import mambaish_config
    from sglang.srt.configs.model_config import is_deepseek_dsa

    given, model = resolving_view(server_args), model_config_of(server_args)
    if given.eagle_copy_drafts == "on" and mambaish_config(model) is None:
        synthid = given.enable_watermark and given.watermark_algorithm == "synthid"
        is_limited = synthid or is_deepseek_dsa(model.hf_config)
        depths = wide_depths(given.speculative_num_steps, max_width, is_limited)
        declare_resolution(server_args, __name__, eagle_wide_depths=depths)
