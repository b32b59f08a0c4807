"""Resuming a corpus or a sweep that holds a digest of the prompts as release 0.1.0 read them.

That release ignored system columns and tools, and ended a prompt at a message of the user. Its
checks are not repeated here, since this reading is used only when it gives the stored digest.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

from sgl_eagle.client.prompts.conversation import Conversation
from sgl_eagle.client.prompts.files import BrokenFileError, open_text
from sgl_eagle.client.prompts.messages import role_of
from sgl_eagle.client.prompts.reader import read_prompts
from sgl_eagle.client.prompts.stream import JSON_SUFFIXES, RecordStream
from sgl_eagle.common.console import say
from sgl_eagle.common.errors import SglEagleError

# Reads a prompt file from its start, each time that it is called.
PromptSource = Callable[[], Iterator[Conversation]]


class _Digested(Protocol):
    @property
    def digest(self) -> str: ...


DigestedT = TypeVar("DigestedT", bound=_Digested)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    content = turn.get("content", turn.get("value"))
    parts: list[Any] = content if isinstance(content, list) else [content]
    text = "\n".join(part["text"] if isinstance(part, dict) else part for part in parts)
    return {"role": role_of(turn), "content": text}


def _messages(record: Any) -> list[dict[str, Any]]:
    match record:
        case {"body": dict(request)}:
            return _messages(request)
        case {"messages": turns} | list(turns):
            last = -1
        case {"conversations": turns} | {"conversation": turns}:
            last = 0
        case {"turns": [text, *_]} | {"prompt": str(text)} | str(text):
            turns, last = [{"role": "user", "content": text}], 0
        case _:
            raise ValueError("release 0.1.0 refused this record")
    asked = [
        n for n, turn in enumerate(turns) if isinstance(turn, dict) and role_of(turn) == "user"
    ]
    return list(map(_message, turns[: asked[last] + 1]))


def _read_legacy(path: Path) -> Iterator[Conversation]:
    with open_text(path) as file:
        stream = RecordStream(file)
        is_json = stream.starts_like_json() or path.suffix.lower() in JSON_SUFFIXES
        for _, record in stream.values() if is_json else stream.lines():
            yield Conversation(_messages(record))


def read_as_begun(
    path: Path, column: str | None, begun: str | None, digested: Callable[[PromptSource], DigestedT]
) -> DigestedT:
    """`digested` of today's reading, unless only the legacy reading has the digest `begun`."""

    def legacy() -> DigestedT | None:
        if begun and not column and path.is_file():
            refusals = (SglEagleError, BrokenFileError, AttributeError, LookupError, TypeError)
            with contextlib.suppress(*refusals, ValueError):
                if (found := digested(lambda: _read_legacy(path))).digest == begun:
                    say(
                        f"warning: an earlier release began this run, and read {path} differently: "
                        "it left out such things as system columns, tools and their results. The "
                        "run goes on with the prompts that it began with. For today's reading, "
                        "choose another --out."
                    )
                    return found
        return None

    try:
        today = digested(lambda: read_prompts(path, column))
    except SglEagleError:
        if found := legacy():
            return found
        raise
    return today if today.digest == begun else legacy() or today
