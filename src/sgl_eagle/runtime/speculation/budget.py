"""Keep speculation's graphs and workspaces within a memory budget, as arguments are resolved."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.model_executor.cuda_graph_config import Backend

from sgl_eagle.common.draft_shape import COPY_ALGORITHM, DEFAULT_DEPTH, widest_batch
from sgl_eagle.memory.model_specs import model_spec
from sgl_eagle.memory.speculation import (
    DEFAULT_BUDGET_GIB,
    GIB,
    STOCK_REQUESTS,
    Serving,
    Speculation,
    default_request_limit,
    sizes_serving,
)
from sgl_eagle.runtime.adapter import BEFORE_1

logger = logging.getLogger(__name__)

BUDGET = "--speculation-memory"


def is_budgeted(spec: Any) -> bool:
    is_counted = spec.speculative_algorithm in ("EAGLE", "EAGLE3", COPY_ALGORITHM)
    return is_counted and not spec.enable_multi_layer_eagle and not BEFORE_1


def needs_request_limit(server_args: Any) -> bool:
    """Whether speculation needs SGLang's small --max-running-requests to bound its memory.

    It does where the budget does not count all: recurrent layers keep a state for each request
    and draft token, and two-batch overlap has three backends for each of ours.
    """
    from sglang.srt.configs.hybrid_arch import mambaish_config

    given = resolving_view(server_args)
    bounded = BEFORE_1 or (is_budgeted(given) and not given.enable_two_batch_overlap)
    return not bounded or mambaish_config(model_config_of(server_args)) is not None


def trim_graph_sizes(sizes: list[int], width: int | None = None) -> list[int]:
    """The batch sizes to capture for a verify of `width` tokens, or else at the current depth."""
    from sglang.srt.runtime_context import get_spec

    spec = get_spec()
    depth = spec.speculative_num_steps if width is None else width - 1
    threshold = spec.speculative_disable_batch_threshold
    if depth and threshold is not None:
        sizes = sizes_serving(sizes, threshold)
    if depth in (spec.eagle_wide_depths or ()):
        sizes = sizes_serving(sizes, widest_batch(depth))
    return sizes


def covering_width(widest: int | None, requests: int, spec: Any = None) -> int | None:
    """The tokens to reserve for each of `requests`, so that any round of them fits.

    SGLang would give each the `widest`, but a wide round has only a few requests.
    """
    from sglang.srt.runtime_context import get_spec
    from sglang.srt.speculative.adaptive_spec_params import resolve_candidate_steps_from_config

    spec = spec or get_spec()
    if not (wide := spec.eagle_wide_depths) or not requests:
        return widest
    rows = (
        (min(requests, widest_batch(depth)) if depth in wide else requests) * (depth + 1)
        for depth in resolve_candidate_steps_from_config(spec.speculative_adaptive_config)
    )
    return math.ceil(max(rows) / requests)


def warm_up_batch(model_runner: Any, requests: int) -> int:
    """The batch for FlashInfer's autotuning, which SGLang would verify at the request limit.

    It has as many tokens as the widest round: a drafted one, or an undrafted one of `requests`.
    """
    from sglang.srt.layers.dp_attention import get_eager_max_batch_size
    from sglang.srt.runtime_context import get_spec

    if (threshold := get_spec().speculative_disable_batch_threshold) is None:
        return requests
    tokens = max(requests, model_runner.max_decode_logits_rows())
    batch = max(math.ceil(tokens / model_runner.decode_num_tokens_per_req()), threshold)
    return min(get_eager_max_batch_size(batch), requests)


def _request_limit(server_args: Any) -> int:
    """The most requests that SGLang would let one scheduler run."""
    given = resolving_view(server_args)
    if given.max_running_requests or needs_request_limit(server_args):
        return max((given.max_running_requests or STOCK_REQUESTS) // given.attn_dp_size, 1)
    if server_args._post_capture_kv_sizing_plan:
        return given.cuda_graph_config.decode.max_bs
    return default_request_limit(given.max_total_tokens, model_config_of(server_args).context_len)


def _speculation(server_args: Any, depths: Sequence[int], switches: bool) -> Speculation:
    from sglang.srt.hf_transformers import get_config

    given, target = resolving_view(server_args), model_config_of(server_args)
    decode, prefill = given.cuda_graph_config.decode, given.cuda_graph_config.prefill
    named = given.prefill_attention_backend, given.decode_attention_backend
    backends = frozenset(backend or given.attention_backend for backend in named)
    serving = Serving(
        model_spec(target.hf_config.to_dict() | {"text_config": target.hf_text_config.to_dict()}),
        backends,
        ranks=given.tp_size // given.attn_dp_size,
        context=target.context_len,
        page_size=given.page_size or 1,
        request_limit=_request_limit(server_args),
        graph_sizes=() if decode.backend == Backend.DISABLED else sorted(decode.bs),
        prefill_graph_tokens=max(prefill.bs or [0]) if prefill.backend == Backend.BREAKABLE else 0,
        trtllm_sparse="trtllm" in (given.dsa_prefill_backend, given.dsa_decode_backend),
    )
    drafter = None
    if given.speculative_draft_model_path not in (None, given.model_path):
        decrypted = (given.decrypted_draft_config_file or "").strip()
        config = get_config(
            given.speculative_draft_model_path,
            trust_remote_code=given.trust_remote_code,
            revision=given.speculative_draft_model_revision,
            model_config_parser=given.model_config_parser,
            **({"_configuration_file": decrypted} if decrypted else {}),
        )
        drafter = model_spec(config.to_dict())
    own_backend, topk = given.speculative_draft_attention_backend, given.speculative_eagle_topk or 1
    is_baseline = given.eagle_worker == "stock" and given.eagle_memory_budget is None
    return Speculation(
        serving,
        drafter,
        frozenset([own_backend]) if own_backend else backends,
        algorithm=given.speculative_algorithm,
        depths=depths,
        topk=topk,
        width=(given.speculative_num_draft_tokens or 1) if topk > 1 else max(depths) + 1,
        switches=switches,
        least_batch=STOCK_REQUESTS // given.attn_dp_size * is_baseline,
        copies=given.eagle_copy_drafts == "on",
        wide_depths=given.eagle_wide_depths or (),
    )


def check_budget(server_args: Any) -> None:
    given = resolving_view(server_args)
    budget = given.eagle_memory_budget
    if budget is not None and not 0 < budget < math.inf:
        raise ValueError(f"{BUDGET} is a size in GiB, so it cannot be {budget}.")
    if budget is not None and not is_budgeted(given):
        raise ValueError(
            f"{BUDGET} needs SGLang 1.0.1, and COPY, or EAGLE3, EAGLE or NEXTN with one head."
        )


def _budget(given: Any) -> tuple[int, str]:
    """In bytes, and in words."""
    size = given.eagle_memory_budget or DEFAULT_BUDGET_GIB
    return int(size * GIB), f"{size:g} GiB ({BUDGET})"


def _fit_wide_depths(server_args: Any, wanted: Speculation) -> Speculation:
    budget, words = _budget(resolving_view(server_args))
    kept = wanted.within(budget)
    if kept.wide_depths != wanted.wide_depths:
        declare_resolution(server_args, __name__, eagle_wide_depths=[*kept.wide_depths] or None)
        logger.warning(
            "The widest round has %d tokens and not %d, to keep speculation within %s.",
            kept.widest_round,
            wanted.widest_round,
            words,
        )
    return kept


def _largest_batch(speculation: Speculation, given: Any) -> tuple[int, str]:
    """The batch, and the budget in words."""
    budget, words = _budget(given)
    if not (batch := speculation.largest_batch(budget)):
        least = f"Drafting for one request takes {speculation.footprint(1).total / GIB:.2f} GiB"
        if given.eagle_memory_budget:
            raise ValueError(f"{least}, and the budget is {words}. Raise it.")
        logger.warning("%s, which is more than the budget of %s.", least, words)
    return max(batch, 1), words


def budget_threshold(server_args: Any, depths: Sequence[int]) -> int | None:
    """The threshold for a server that can switch to depth 0: the user's, or the budget's.

    `depths` are the ordinary ones. A wide depth that the budget cannot hold is given up here.
    """
    given = resolving_view(server_args)
    threshold = given.speculative_disable_batch_threshold
    if not is_budgeted(given):
        return threshold
    speculation = _fit_wide_depths(server_args, _speculation(server_args, depths, switches=True))
    batch, budget = _largest_batch(speculation, given)
    if batch >= min(speculation.target.request_limit, math.inf if threshold is None else threshold):
        return threshold
    logger.log(
        logging.INFO if threshold is None else logging.WARNING,
        "Batches of more than %d requests are not drafted%s, to keep speculation within %s.",
        batch,
        "" if threshold is None else f", though the threshold is {threshold}",
        budget,
    )
    return batch


def limit_requests(server_args: Any) -> None:
    """For a server that drafts for every batch, lower the default request limit to the budget's."""
    from sglang.srt.speculative.adaptive_spec_params import resolve_candidate_steps_from_config

    given = resolving_view(server_args)
    if not is_budgeted(given):
        return
    depths = [given.speculative_num_steps or DEFAULT_DEPTH]
    if given.speculative_adaptive:
        depths = resolve_candidate_steps_from_config(given.speculative_adaptive_config)
    speculation = _speculation(server_args, depths, switches=False)
    batch, budget = _largest_batch(speculation, given)
    if batch >= (limit := speculation.target.request_limit):
        return
    requests = batch * given.attn_dp_size
    if given.max_running_requests is None:
        declare_resolution(server_args, __name__, max_running_requests=requests)
        logger.warning(
            "--max-running-requests is %d, to keep speculation within %s: every batch is drafted.",
            requests,
            budget,
        )
    else:
        logger.warning(
            "Every batch is drafted, so with --max-running-requests %d speculation takes about "
            "%.1f GiB of each GPU. The budget of %s allows %d requests.",
            given.max_running_requests,
            speculation.footprint(limit).total / GIB,
            budget,
            requests,
        )
