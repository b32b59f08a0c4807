"""Split an output into reasoning and content, with the same result however it is cut up.

There is no second code path for a whole text: it is a stream of one chunk.
"""

import enum
import functools
from typing import Protocol

from sgl_eagle.common.think_tags import CLOSE, OPEN, Marks


class Phase(enum.Enum):
    UNDECIDED = enum.auto()  # An opening tag starts the thinking, and other text the answer.
    OPENED = enum.auto()  # The prompt opened the block. The model may still repeat the tag.
    THINKING = enum.auto()
    ANSWERING = enum.auto()

    @property
    def in_block(self) -> bool:
        return self in (Phase.OPENED, Phase.THINKING)


class Splitter(Protocol):
    @property
    def phase(self) -> Phase: ...

    def feed(self, text: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the content that are now certain. `last` holds nothing back."""


_marks = functools.cache(Marks)


class ThinkSplitter:
    """One think block at the very start, then the answer, in which tags are text.

    `tool_call` also ends the block, and stays in the content for the tool-call parser.
    """

    def __init__(self, phase: Phase, tool_call: str | None = None) -> None:
        self.phase = phase
        self._ends = _marks(CLOSE, tool_call) if tool_call else _marks(CLOSE)
        self._held = ""

    def feed(self, text: str, last: bool = False) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        if self.phase in (Phase.UNDECIDED, Phase.OPENED):
            start = text.lstrip()
            if start.startswith(OPEN):
                text, self.phase = start.removeprefix(OPEN), Phase.THINKING
            elif OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self.phase = Phase.THINKING if self.phase.in_block else Phase.ANSWERING
        if self.phase is Phase.ANSWERING:
            return "", text
        if end := self._ends.search(text):
            self.phase = Phase.ANSWERING
            return text[: end.start()], text[end.start() :].removeprefix(CLOSE)
        settled = len(text) if last else self._ends.settled(text)
        self._held = text[settled:]
        return text[:settled], ""
