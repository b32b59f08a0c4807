"""Where a rendered prompt leaves the model: inside a think block, past it, or free to choose."""

import re
from collections.abc import Sequence
from typing import Any

from sgl_eagle.common.think_tags import CLOSE, OPEN
from sgl_eagle.runtime.reasoning.splitting import Phase, ThinkSplitter

# What follows a turn's last control token: perhaps the role's name, then the template's own tag.
_TAGGED_TURN = re.compile(rf"\w*\s*(?={OPEN}|{CLOSE})")


def phase_after(turn: str, prefix: str = "", tool_call: str | None = None) -> Phase:
    """`turn` is the prompt from its last control token on, and `prefix` a message to continue.

    A tag counts at either end of the turn only. In between it can be a user's or a tool's text.
    """
    if turn.rstrip().endswith(OPEN):
        phase = Phase.OPENED
    elif turn.rstrip().endswith(CLOSE):
        phase = Phase.ANSWERING
    elif header := _TAGGED_TURN.match(turn):
        phase, prefix = Phase.UNDECIDED, turn[header.end() :] + prefix
    else:
        phase = Phase.UNDECIDED
    if not prefix.strip():
        return phase
    splitter = ThinkSplitter(phase, tool_call)
    splitter.feed(prefix, last=True)
    return splitter.phase


class PromptReader:
    """Decodes only the last turn's header, so a long prompt costs no more than a short one."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._size = len(tokenizer)
        added = tokenizer.get_added_vocab()
        self._controls = {
            token for text, token in added.items() if text.strip() not in (OPEN, CLOSE, "")
        }

    def last_turn(self, prompt: Sequence[int], prefix: str = "") -> str:
        """The text from the last control token up to the continued message, if there is one."""
        end = len(prompt)
        if prefix:
            end = max(end - len(self._tokenizer.encode(prefix, add_special_tokens=False)), 0)
        start = end
        # Ids outside the vocabulary are media, or a client's mistake that is refused later.
        while start and 0 <= (token := prompt[start - 1]) < self._size:
            if token in self._controls:
                break
            start -= 1
        return self._tokenizer.decode(prompt[start:end], skip_special_tokens=False)
