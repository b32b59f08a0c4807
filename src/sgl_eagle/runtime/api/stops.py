"""Stop strings and stop regexes: which match counts, and where the text is cut.

As in vLLM, a match counts only if it ends past the first `min_new_tokens` tokens. It may start
within them. The scheduler finds the match, and the detokenizer cuts the text.
"""

import os
import re
from collections.abc import Callable
from typing import Any

# Carries the text from the match on, in a finish reason, as far as the detokenizer.
MATCHED_TAIL = "matched_tail"


def without_empty(stops: str | list[str] | None) -> list[str]:
    """An empty stop would match at once."""
    return [stop for stop in ([stops] if isinstance(stops, str) else stops or ()) if stop != ""]


def check_stop_regex(pattern: str) -> None:
    """Raises ValueError, which SGLang answers with status 400."""
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"stop_regex {pattern!r} is not a valid regex: {error}.") from None


def string_start(stop: str, text: str, protected: int) -> int:
    """Where the first `stop` that ends past the first `protected` characters starts, or -1."""
    return text.find(stop, max(0, protected - len(stop) + 1))


def regex_start(pattern: str, text: str, protected: int) -> int:
    """As `string_start`."""
    search, position = re.compile(pattern).search, 0
    while position <= len(text) and (match := search(text, position)):
        if match.end() > protected:
            return match.start()
        position = match.start() + 1
    return -1


def matches(request: Any, start_of: Callable[[str, str, int], int], stop: str, tail: str) -> bool:
    """Whether `stop` ends the request, whose last tokens read `tail`."""
    free = len(request.output_ids) - request.sampling_params.min_new_tokens
    if free <= 0:
        return False
    window, protected = request._stop_match_tail_len(1), 0
    if free < window:
        early = request.tokenizer.decode(request.output_ids[-window:-free])
        # A character whose bytes lie on both sides is not protected.
        protected = len(os.path.commonprefix([early, tail]))  # noqa: RUF071
    start = start_of(stop, tail, protected)
    if start >= 0:
        request.matched_tail = tail[start:]
    return start >= 0


def may_be_in_stop(request: Any) -> bool:
    """Whether the output ends in what could become a stop, and so cannot be sent yet."""
    # SGLang cuts a regex's match too, if the pattern is the very text that it matched.
    stops = request.sampling_params.stop_strs + request.sampling_params.stop_regex_strs
    if not stops:
        return False
    window = request.output_ids[-max(len(stop.encode()) for stop in stops) :]
    tail = request.tokenizer.decode(window).rstrip("\N{REPLACEMENT CHARACTER}")  # Half a character.
    return any(
        tail.endswith(stop[:length])
        for stop in stops
        for length in range(1, min(len(stop) - 1, len(tail)) + 1)
    )


def trim_last_stop(
    state: Any, trim: Callable[..., str], new_text: str, finish_reason: dict[str, Any]
) -> str:
    """SGLang's `trim` cuts at the first occurrence, so it is shown only the one that matched."""
    text = state.get_decoded_text() + new_text
    tail = finish_reason.pop(MATCHED_TAIL, text)
    if not text.endswith(tail):  # The match is in a special token, which the text leaves out.
        return text
    return text.removesuffix(tail) + trim(tail, finish_reason, state.header.no_stop_trim)
