"""Speculation's part in SGLang's argument resolution: defaults, and refusals by name."""

import io
import json
import logging
from pathlib import Path
from typing import IO, Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.model_executor.cuda_graph_config import Backend

from sgl_eagle.common.draft_shape import COPY_ALGORITHM, draft_shape
from sgl_eagle.runtime.adapter import warn_of_limits
from sgl_eagle.runtime.speculation.budget import budget_threshold, check_budget, limit_requests
from sgl_eagle.runtime.speculation.copying.settings import resolve_copy_drafts, resolve_wide_depths
from sgl_eagle.runtime.speculation.drafting.defaults import default_mode
from sgl_eagle.runtime.speculation.policy.depths import candidate_depths

logger = logging.getLogger(__name__)

THRESHOLD = "--speculative-disable-batch-threshold"
AUTO = "--speculation auto"

# Settings that accept drafts by another rule than "equals the target's draw", with their defaults.
_OTHER_ACCEPTANCE = {
    "speculative_use_rejection_sampling": False,
    "speculative_use_block_verification": False,
    "speculative_accept_threshold_single": 1.0,
    "speculative_accept_threshold_acc": 1.0,
}


def uses_our_worker(spec: Any) -> bool:
    return (
        spec.speculative_algorithm in ("EAGLE", "EAGLE3", COPY_ALGORITHM)
        and spec.eagle_worker == "sgl-eagle"
        and not spec.enable_multi_layer_eagle
    )


def resolve_speculation(server_args: Any) -> None:
    """Runs once the algorithm's name is final, before SGLang sizes anything from the depth."""
    given = resolving_view(server_args)
    max_width = given.speculative_num_draft_tokens
    resolve_copy_drafts(server_args)
    if given.speculative_algorithm == "EAGLE3" or uses_our_worker(given):
        if not given.speculative_adaptive:
            _resolve_shape(server_args)
        if given.eagle_worker == "stock" and given.device == "cpu":
            logger.warning(
                "SGLang's stock worker verifies greedily on a CPU: after the first token, "
                "temperature and seed have no effect."
            )
    if uses_our_worker(given):
        if given.grammar_backend == "outlines":
            raise ValueError(
                "--grammar-backend outlines cannot take back a rejected draft. Use xgrammar or "
                "llguidance, or --speculation off."
            )
        for name, default in _OTHER_ACCEPTANCE.items():
            if getattr(server_args, name) != default:
                raise ValueError(
                    f"--{name.replace('_', '-')} changes which drafts are accepted, so outputs "
                    "would depend on speculation. Leave it out, or use --worker stock."
                )
        warn_of_limits("speculation")
    check_budget(server_args)
    _resolve_switching(server_args, max_width)


def _resolve_shape(server_args: Any) -> None:
    """Fill in whichever of steps, top-k and draft tokens is missing. SGLang wants all or none."""
    given = resolving_view(server_args)
    depth, topk, width = draft_shape(
        given.speculative_num_steps,
        given.speculative_eagle_topk,
        given.speculative_num_draft_tokens,
    )
    if depth < 1 or topk < 1:
        raise ValueError(
            f"--speculative-num-steps and --speculative-eagle-topk must be at least 1, not {depth} "
            f"and {topk}. To serve without drafting, use --speculation off."
        )
    max_width = 1 + topk + (depth - 1) * topk**2
    if topk > 1 and not depth < width <= max_width:
        raise ValueError(
            f"--speculative-num-draft-tokens is {width}, but a tree of depth {depth} and top-k "
            f"{topk} needs {depth + 1} to {max_width}."
        )
    declare_resolution(
        server_args,
        __name__,
        speculative_num_steps=depth,
        speculative_eagle_topk=topk,
        speculative_num_draft_tokens=width,
    )


def _why_depth_is_fixed(server_args: Any) -> str | None:
    from sglang.srt.speculative.adaptive_spec_params import adaptive_unsupported_reason

    given = resolving_view(server_args)
    if given.speculative_algorithm is None:
        return "a server that does not speculate"
    if given.eagle_worker == "stock":
        return "--worker stock"
    if given.speculative_adaptive:
        return "--speculative-adaptive, which has its own table of batch sizes"
    if (given.speculative_eagle_topk or 1) > 1:
        return f"draft trees (--speculative-eagle-topk {given.speculative_eagle_topk})"
    if given.pp_size > 1:
        return f"pipeline parallelism (--pp-size {given.pp_size})"
    if given.enable_lora or (given.lora_paths and given.enable_lora is None):
        return "LoRA adapters"
    if given.enable_hisparse:
        return "--enable-hisparse"
    # Full prefill graphs read one attention backend's buffers, but each depth has its own backend.
    if given.cuda_graph_config.prefill.backend == Backend.FULL:
        return "full prefill graphs (--cuda-graph-backend-prefill full)"
    if unsupported := adaptive_unsupported_reason(server_args):
        return f"these settings: {unsupported}"
    return None


def _resolve_switching(server_args: Any, max_width: int | None) -> None:
    given = resolving_view(server_args)
    mode, threshold = given.eagle_speculation, given.speculative_disable_batch_threshold
    if threshold is not None and threshold < 0:
        raise ValueError(f"{THRESHOLD} is a batch size, so it cannot be {threshold}.")
    if reason := _why_depth_is_fixed(server_args):
        for flag, asked in ((THRESHOLD, threshold is not None), (AUTO, mode == "auto")):
            if asked:
                raise ValueError(f"{flag} would have no effect with {reason}. Drop one of the two.")
        if mode is None and uses_our_worker(given) and not given.speculative_adaptive:
            logger.warning("Drafting at a fixed depth: it cannot tune itself with %s.", reason)
        return limit_requests(server_args)
    switches = mode == "auto" or default_mode(server_args) == "auto"
    mode = mode or ("auto" if switches else "on")
    declare_resolution(server_args, __name__, eagle_speculation=mode)
    if not switches and threshold is None:
        return limit_requests(server_args)
    depths = candidate_depths(given.speculative_num_steps, mode == "auto")
    if mode == "auto":
        resolve_wide_depths(server_args, max_width)
    threshold = budget_threshold(server_args, depths)
    if mode == "auto" or threshold is not None:
        # SGLang sizes its buffers from the adaptive table's depths, and keys on the flag to turn
        # off whatever cannot follow a switch. SGLang's adaptive policy is never consulted.
        table = json.dumps({"1": {"candidate_steps": depths + (given.eagle_wide_depths or [])}})
        declare_resolution(
            server_args,
            __name__,
            speculative_adaptive=True,
            speculative_adaptive_config=table,
            speculative_disable_batch_threshold=threshold,
        )


def open_adaptive_table(config: str) -> IO[str]:
    """An adaptive table is a path or the JSON itself, which reaches every node with no file."""
    return io.StringIO(config) if config.startswith("{") else Path(config).open()
