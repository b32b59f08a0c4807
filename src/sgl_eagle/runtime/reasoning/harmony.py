"""Split gpt-oss's output, a series of messages in the Harmony format:

    <|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f<|message|>ARGUMENTS<|call|>
    <|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

The prompt holds the first `<|start|>assistant`.
"""

import re

from sgl_eagle.common.think_tags import Marks
from sgl_eagle.runtime.reasoning.splitting import Phase

_START, _CHANNEL, _RECIPIENT = "<|start|>", "<|channel|>", " to="
_ROLE = f"{_START}assistant"
_MESSAGE, _CALL, _RETURN = "<|message|>", "<|call|>", "<|return|>"
_HEADER_STARTS = Marks(_START, _CHANNEL)
_HEADER_END = Marks(_MESSAGE)
_MESSAGE_ENDS = Marks("<|end|>", _CALL, _RETURN)
_ANSWER_END = Marks(_RETURN)


class HarmonySplitter:
    """The analysis channel is reasoning. A message with a recipient is a tool call, whatever its
    channel: it goes to the content whole and framed, as the tool-call parser needs it.

    `prefix` is the start of the turn that the prompt already holds.
    """

    def __init__(self, prefix: str = "") -> None:
        self._held = ""
        self._header: str | None = None  # None between messages
        self._in_body = False
        self._channel = ""
        self._call = ""
        self._at_start = True
        self.feed(prefix)
        if self._in_body and not self._is_call:
            self._held = ""

    @property
    def _is_call(self) -> bool:
        return "to=" in (self._header or "")

    @property
    def phase(self) -> Phase:
        if not self._in_body:
            return Phase.UNDECIDED
        return Phase.THINKING if self._is_reasoning else Phase.ANSWERING

    @property
    def _is_reasoning(self) -> bool:
        return self._in_body and self._channel == "analysis" and not self._is_call

    def feed(self, text: str, last: bool = False) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        if self._at_start:
            # The first header is already open, and its recipient may come before its channel.
            if _RECIPIENT.startswith(text) and not last:
                self._held = text
                return "", ""
            self._at_start = False
            self._header = "" if text.startswith(_RECIPIENT) else None
        reasoning, content = "", ""
        while True:
            marks = self._expected_markers()
            mark = marks.search(text)
            end = mark.start() if mark else len(text) if last else marks.settled(text)
            if self._header is not None and not self._in_body:
                self._header += text[:end]
            elif self._is_call:
                self._call += text[:end]
            elif self._is_reasoning:
                reasoning += text[:end]
            else:  # Also between messages, where a grammar puts its bare JSON.
                content += text[:end]
            if mark is None:
                self._held = text[end:]
                return reasoning, content + (self._end_message("") if last else "")
            content += self._consume_marker(mark[0])
            text = text[mark.end() :]

    def _expected_markers(self) -> Marks:
        if self._header is None:
            return _HEADER_STARTS
        if not self._in_body:
            return _HEADER_END
        return _ANSWER_END if self._channel == "final" and not self._is_call else _MESSAGE_ENDS

    def _consume_marker(self, mark: str) -> str:
        if self._header is None:
            self._header = mark
        elif not self._in_body:
            channel = re.search(r"<\|channel\|>\s*([a-z]+)", self._header.lower())
            self._channel, self._in_body = channel[1] if channel else "", True
        else:
            return self._end_message(mark)
        return ""

    def _end_message(self, mark: str) -> str:
        header, call = self._header or "", ""
        if self._in_body and self._is_call:
            role = "" if header.startswith(_START) else _ROLE
            call = f"{role}{header}{_MESSAGE}{self._call}{mark}"
        self._header, self._in_body, self._call = None, False, ""
        return call
