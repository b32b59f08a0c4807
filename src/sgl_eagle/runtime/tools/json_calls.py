"""Read forced calls where the model's own format has no grammar, and SGLang's makes it write

    [{"name": NAME, "parameters": {...}}, ...]

A JSON library yields values. A stream needs the arguments' text, as it comes and when cut short.
"""

import json
import re
from typing import NamedTuple

_HEADER = re.compile(
    r'(?:\[\s*)?\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"parameters"\s*:\s*(?=\S)'
)
_BRACKET = re.compile(r"[\[{]")


class Piece(NamedTuple):
    call: int  # counted from 0
    name: str | None  # in a call's first piece only
    arguments: str


class JsonCallReader:
    """Gives the same text and calls however the output is cut up."""

    def __init__(self) -> None:
        self.calls = 0
        self.in_arguments = False
        self._held = ""
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def feed(self, text: str, last: bool = False) -> tuple[str, list[Piece]]:
        """Any text before the first call, such as unseparated thinking, and the calls."""
        text, self._held = self._held + text, ""
        content, pieces = "", []
        while text:
            name = None
            if not self.in_arguments:
                header = _HEADER.search(text)
                if header is None:
                    break
                if not self.calls:
                    content = text[: header.start()].rstrip()
                name, text = json.loads(header[1], strict=False), text[header.end() :]
                self.calls += 1
                self.in_arguments = True
            end = self._scan_arguments(text)
            pieces.append(Piece(self.calls - 1, name, text[:end]))
            text = text[end:]
        if not self.calls:
            content = text if last else _BRACKET.split(text, maxsplit=1)[0].rstrip()
            text = text.removeprefix(content)
        self._held = text
        return content, pieces

    def _scan_arguments(self, text: str) -> int:
        """How much of the text belongs to the arguments."""
        for position, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "[{":
                self._depth += 1
            elif character in "]}":
                # Where a tool's schema admits a bare value, the call's own brace ends it.
                bare, self._depth = not self._depth, max(self._depth - 1, 0)
                if not self._depth:
                    self.in_arguments = False
                    return position + (not bare)
        return len(text)
