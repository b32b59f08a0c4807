"""What our hooks do differently on SGLang 0.5.23.

The patches deal with moved anchors and missing fields. This module holds the other differences.
"""

import copy
import dataclasses
import logging
import secrets
from collections.abc import Iterable
from typing import Any

import sglang
from packaging.version import Version
from sglang.srt.runtime_context import get_exec

logger = logging.getLogger(__name__)

BEFORE_1 = Version(sglang.__version__).major < 1

_SEEDS = "sampling_seed" if BEFORE_1 else "sampling_seeds"
_LIMITS = {
    "speculation": "its verify applies penalties and min_new_tokens once a round, not once a "
    "token, and skips custom logit processors. Requests that use them can get other outputs than "
    "with --speculation off. No budget bounds the memory of its drafting graphs. And it keeps a "
    "round's tokens free at the end of the context",
    "reasoning": "where the prompt lets the model skip thinking and it does, a JSON schema or "
    "regex does not bind the reply. And a tool call that cuts the thinking short is counted in "
    "reasoning_tokens",
}


def warn_of_limits(feature: str) -> None:
    """Say at start which of this feature's promises the running SGLang cannot keep."""
    if BEFORE_1:
        logger.warning(
            "On SGLang %s, %s. SGLang 1.0.1 has no such limit.",
            sglang.__version__,
            _LIMITS[feature],
        )


def all_greedy(info: Any) -> bool:
    return info.is_all_greedy if BEFORE_1 else info.facts.all_greedy


def seeds(info: Any) -> Any:
    return getattr(info, _SEEDS)


def without_seeds(info: Any) -> Any:
    return dataclasses.replace(info, **{_SEEDS: None})


def finish_logits(sampler: Any, logits: Any, info: Any) -> Any:
    """Apply the logit processors that 0.5.23 runs in its sampler. Returns `info` without them."""
    if not BEFORE_1:
        return info
    sampler._preprocess_logits(logits, info)
    return dataclasses.replace(info, has_custom_logit_processor=False)


def extend_drafter(worker: Any, batch: Any, states: Any) -> Any:
    """Run SGLang's draft worker over a prefill of one token a request, which is already shifted."""
    tokens = batch.input_ids
    if BEFORE_1:
        return worker._draft_extend_for_prefill(batch, states, tokens)
    return worker._run_draft_extend_for_prefill(
        batch, target_hidden_states=states, next_token_ids=tokens, mm_input_embeds=None
    )


def give_fresh_seeds(messages: Iterable[Any]) -> None:
    """Seed each unseeded request, to which 0.5.23 would give 42.

    This runs on one rank, before the requests are broadcast, so all ranks get the same seeds.
    """
    if get_exec().deterministic.enable_deterministic_inference:
        return
    for message in messages:
        for request in getattr(message, "batch", None) or [message]:
            settings = getattr(request, "sampling_params", None)
            if getattr(settings, "sampling_seed", 0) is None:
                request.sampling_params = copy.copy(settings)  # Requests may share the object.
                request.sampling_params.sampling_seed = secrets.randbits(63)


def count_as_reasoning(request: Any, tokens: list[int], model_config: Any) -> None:
    lookahead = () if BEFORE_1 else (model_config.think_end_lookahead_id,)
    request.update_reasoning_tokens(tokens, model_config.think_end_ids, *lookahead)
