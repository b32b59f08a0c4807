"""The tags that models put around their reasoning, and the parsers that read them."""

import re
from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"

# SGLang's reasoning parsers for one think block and then the answer. sgl-eagle splits for these.
THINK_PARSERS = frozenset(
    {"deepseek-r1", "deepseek-v3", "glm45", "kimi_k2", "minimax", "qwen3", "qwen3-thinking"}
)
HARMONY_PARSER = "gpt-oss"


class Format(NamedTuple):
    opening: str
    closing: str
    parser: str | None  # None where SGLang has no parser


FORMATS = (
    Format(OPEN, CLOSE, "deepseek-r1"),
    Format("<|channel|>analysis", "<|channel|>final", HARMONY_PARSER),
    Format("<mm:think>", "</mm:think>", "minimax-m3"),
    Format("<ernie:think>", "</ernie:think>", "ernie55"),
    Format("<seed:think>", "</seed:think>", None),
    Format("◁think▷", "◁/think▷", "kimi"),
    Format("[THINK]", "[/THINK]", "mistral"),
    Format("<|channel>", "<channel|>", "gemma4"),
    Format("<|START_THINKING|>", "<|END_THINKING|>", "cohere_command4"),
    Format("<|inner_prefix|>", "<|inner_suffix|>", "apertus2509"),
)
FORMAT_OF = {tag: each for each in FORMATS for tag in (each.opening, each.closing)}


class Marks:
    """Finds any of several strings in streamed text, where a chunk may end inside one."""

    def __init__(self, *marks: str) -> None:
        self.search = re.compile("|".join(map(re.escape, marks))).search
        prefixes = {mark[:length] for mark in marks for length in range(1, len(mark))}
        self._unfinished = re.compile(rf"(?:{'|'.join(map(re.escape, prefixes))})\Z").search
        self._longest = max(map(len, marks))

    def settled(self, text: str) -> int:
        """The length of the text, less a suffix that the next chunk could complete to a mark."""
        match = self._unfinished(text, max(len(text) - self._longest, 0))
        return match.start() if match else len(text)


ANY_TAG = Marks(*FORMAT_OF)
