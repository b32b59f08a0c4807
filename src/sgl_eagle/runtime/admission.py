"""Prompts that would crash the scheduler, and every request with it."""

from collections.abc import Sequence


def check_prompt(token_ids: Sequence[int] | None, vocabulary: int) -> None:
    """SGLang answers a ValueError with status 400."""
    if not token_ids:
        raise ValueError("The prompt is empty. It needs at least one token.")
    if min(token_ids) < 0 or max(token_ids) >= vocabulary:
        bad = next(token for token in token_ids if not 0 <= token < vocabulary)
        raise ValueError(f"The prompt has token id {bad}; valid ids are 0 to {vocabulary - 1}.")
