"""Refuse or shorten the requests that the scheduler could not serve to their end."""

from collections.abc import Sequence
from typing import Any


def check_prompt(
    request: Any, token_ids: Sequence[int] | None, model_config: Any, is_multimodal: bool
) -> None:
    """Raises ValueError, which SGLang answers with status 400."""
    # Media placeholders lie outside the vocabulary, and embeddings replace the ids.
    if is_multimodal or getattr(request, "input_embeds", None):
        return
    if not token_ids:
        if getattr(request, "session_params", None):  # A session's turn may add no token.
            return
        raise ValueError("The prompt is empty. It needs at least one token.")
    vocab_size = model_config.token_id_vocab_size
    if min(token_ids) < 0 or max(token_ids) >= vocab_size:
        bad = next(token for token in token_ids if not 0 <= token < vocab_size)
        raise ValueError(f"The prompt has token id {bad}; valid ids are 0 to {vocab_size - 1}.")


def has_media(request: Any) -> bool:
    """The `is_multimodal` that SGLang 1.0.1 passes, for 0.5.23. An encoder may hold the media."""
    return request.contains_mm_input() or getattr(request, "need_wait_for_mm_inputs", False)


def drafting_reserve() -> int:
    """The KV slots that a request holds ahead of its tokens, beyond plain decoding's one."""
    from sglang.srt.mem_cache.allocation_sizing import get_decode_ahead

    return get_decode_ahead() - 1
