"""Llama 3 may write a call as bare JSON, so SGLang's parser swallows an answer from a brace on."""

import re
from typing import Any

from sglang.srt.function_call.core_types import StreamingParseResult
from sglang.srt.function_call.llama32_detector import Llama32Detector

from sgl_eagle.common.think_tags import Marks

_TAG = Marks("<|python_tag|>")
_CALL = re.compile(
    r"""\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?["']name["']\s*:\s*["']([^"']*)["']"""
)
_LONGEST_HEADER = 160  # characters up to the end of a name, which the APIs limit to 64 or 128


def _starts_with_call(text: str, tools: list[Any]) -> bool:
    header = _CALL.match(text[:_LONGEST_HEADER])
    return header is not None and any(tool.function.name == header[1] for tool in tools)


class LlamaDetector(Llama32Detector):
    """Bare JSON is a call only at the start of the output, and if it names one of the tools."""

    def __init__(self) -> None:
        super().__init__()
        self._held = ""
        self._at_start = True
        self._calling = False

    def detect_and_parse(self, text: str, tools: list[Any]) -> Any:
        if _TAG.search(text) or _starts_with_call(text, tools):
            return super().detect_and_parse(text, tools)
        return StreamingParseResult(normal_text=text)

    def parse_streaming_increment(self, new_text: str, tools: list[Any]) -> Any:
        if self._calling:
            return super().parse_streaming_increment(new_text, tools)
        text, self._held = self._held + new_text, ""
        tag = _TAG.search(text)
        if tag or (self._at_start and _starts_with_call(text, tools)):
            self._calling = True
            start = tag.start() if tag else 0
            result = super().parse_streaming_increment(text[start:], tools)
            result.normal_text = text[:start] + result.normal_text
            return result
        undecided = self._at_start and text.startswith("{") and len(text) < _LONGEST_HEADER
        settled = 0 if undecided else _TAG.settled(text)
        self._at_start = self._at_start and not settled
        self._held = text[settled:]
        return StreamingParseResult(normal_text=text[:settled])

    def finish(self, tools: list[Any]) -> Any:
        if self._calling:  # SGLang 0.5.23 takes one step a chunk, which may only give the name.
            return super().parse_streaming_increment("", tools)
        text, self._held = self._held, ""
        return StreamingParseResult(normal_text=text)
