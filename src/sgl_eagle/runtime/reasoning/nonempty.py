"""`force_nonempty_content`: where no answer follows, the reasoning stands in for it."""

from typing import Any


class NonemptyContent:
    """Amends the results of any of SGLang's detectors, or of ours. White space is no answer."""

    def __init__(self, detector: Any, stream_reasoning: bool) -> None:
        self._waiting = getattr(detector, "_force_nonempty_content", False)
        self._stream_reasoning = stream_reasoning
        self._reasoning = ""
        self._sent = 0  # characters of the reasoning
        self._content = ""

    def apply(self, result: Any, last: bool) -> None:
        if not self._waiting:
            return
        self._reasoning += result.reasoning_text or ""
        self._content += result.normal_text or ""
        answered = bool(self._content.strip())
        self._waiting = not (answered or last)
        reasoning, content = "", ""
        if answered:
            reasoning, content = self._reasoning[self._sent :], self._content
        elif last:
            content = self._reasoning or self._content
        elif self._stream_reasoning:
            reasoning, self._sent = self._reasoning[self._sent :], len(self._reasoning)
        result.reasoning_text, result.normal_text = reasoning, content
