"""Prompt files: plain text, or JSON and JSON Lines in OpenAI, ShareGPT or MT-Bench form.

A file is read as a stream, so memory does not grow with its size.
"""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from sgl_eagle.common.errors import SglEagleError

# Chat messages, each a role and a content. The last is the user's.
Prompt = list[dict[str, str]]

MAX_FILE_BYTES = 10**9
MAX_RECORD_CHARACTERS = 8 * 10**6
_READ_CHARACTERS = 1 << 14
_LOOKAHEAD = 200  # Characters that suffice to tell what kind of record starts here.

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OTHER_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".gz", ".zip", ".yaml", ".yml")
_LOOKS_LIKE_JSON = re.compile(r'(\[\s*)*\{\s*"|\[\s*"')
# Joining files leaves byte order marks between records.
_SPACE = re.compile(r"[\s\ufeff]*")
# `open_text` turns undecodable bytes into lone surrogates.
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "model"], "assistant"),
}


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A user's file in UTF-8, UTF-16 or UTF-32, with any line ends."""
    try:
        with path.open("rb") as file:
            if (size := path.stat().st_size) > MAX_FILE_BYTES:
                raise SglEagleError(
                    f"{path} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}. "
                    "Use a part of it."
                )
            encoding = json.detect_encoding(file.peek(4)[:4])
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
    except OSError as error:
        raise SglEagleError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise SglEagleError(f"{path} is not text ({error}). Save it as UTF-8.") from None


class _RecordReader:
    """Streams the lines or JSON values of a file, buffering little more than one of them.

    The standard library parses each value, because ijson does not read what users have. It refuses
    the NaN that Python writes, a comma after the last record, the byte order marks of joined files
    and bad bytes in unused fields. Its C backend turns a lone surrogate into "?" in silence, and
    its errors have no line number.
    """

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._at = 0  # the index in `_text` of the first character not yet consumed
        self._columns_dropped = 0  # the characters of its first line that precede `_text`
        self.line = 1

    def _column(self, at: int) -> int:
        start = self._text.rfind("\n", 0, at)
        return at - start + (self._columns_dropped if start < 0 else 0)

    def _read_more(self) -> bool:
        """Drop the consumed text and at least double the rest. False at the end of the file."""
        more = self._file.read(max(_READ_CHARACTERS, len(self._text) - self._at))
        if more:
            self._columns_dropped = self._column(self._at) - 1
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _read_more_of_record(self) -> bool:
        """False at the end of the file, or once the record is over the length limit."""
        return len(self._text) - self._at <= MAX_RECORD_CHARACTERS and self._read_more()

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self, length: int = 1) -> str:
        """Skip white space, and return the next characters. Empty at the end of the file."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if len(self._text) - self._at >= length or not self._read_more():
                return self._text[self._at : self._at + length]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def _check_length(self, end: int) -> None:
        if end - self._at > MAX_RECORD_CHARACTERS:
            raise ValueError(f"a record may have at most {MAX_RECORD_CHARACTERS:,} characters")

    def lines(self) -> Iterator[str]:
        while self.peek():
            while (end := self._text.find("\n", self._at)) < 0 and self._read_more_of_record():
                pass
            end = len(self._text) if end < 0 else end
            self._check_length(end)
            yield self._text[self._at : end].rstrip()
            self._move(end)

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return json.JSONDecoder().raw_decode(self._text, self._at)
            except json.JSONDecodeError:
                if not self._read_more_of_record():
                    raise

    def _value(self) -> Iterator[Any]:
        """Yields one value before consuming it, so that an error names the value's first line."""
        self.peek(_LOOKAHEAD)
        try:
            value, end = self._decode()
        except json.JSONDecodeError as error:
            unterminated = error.msg.startswith("Unterminated string")
            self._check_length(len(self._text) if unterminated else error.pos)
            lines = self._text.count("\n", self._at, error.pos)
            place = f"line {self.line + lines}, " if lines else ""
            cause = error.msg.removesuffix(" at")
            column = self._column(error.pos)
            raise ValueError(f"not valid JSON: {cause} at {place}column {column}") from None
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None
        self._check_length(end)
        yield value
        self._move(end)

    def records(self) -> Iterator[Any]:
        """Values one after another. An array of messages is one record, and any other is many."""
        while start := self.peek(_LOOKAHEAD):
            if re.match(r'\[\s*\{\s*"(role|content|from|value)"', start) or not self.skip("["):
                yield from self._value()
                continue
            while not self.skip("]"):
                yield from self._value()
                if not self.skip(",") and self.peek() != "]":
                    raise ValueError("not valid JSON: expected , or ] after a record")


def _content(content: Any) -> str:
    if isinstance(content, list):
        parts: list[Any] = [
            part.get("text") if isinstance(part, dict) else part for part in content
        ]
        if not all(isinstance(part, str) for part in parts):
            raise ValueError("a message has a part that is not text, such as an image")
        content = "\n".join(parts)
    if not isinstance(content, str):
        raise ValueError(f"expected a message's text, found {json.dumps(content)[:40]}")
    if _NOT_TEXT.search(content):
        raise ValueError("it holds bytes that are not text. Save the file as UTF-8")
    return content


def _message(turn: Any) -> dict[str, str]:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if str(role).lower() not in _ROLES:
        raise ValueError(f"a message's role must be system, user or assistant, not {role!r:.40}")
    content = _content(turn.get("content", turn.get("value")))
    return {"role": _ROLES[str(role).lower()], "content": content}


def _conversation(turns: Any, *, first_turn: bool) -> Prompt:
    """The messages up to the user's first or last. What follows is the model's to write."""
    if not isinstance(turns, list):
        raise ValueError("expected a list of messages")
    asked = [
        number
        for number, turn in enumerate(turns)
        if isinstance(turn, dict)
        and _ROLES.get(str(turn.get("role", turn.get("from"))).lower()) == "user"
    ]
    if not asked:
        raise ValueError("the conversation has no message from the user")
    prompt = [_message(turn) for turn in turns[: asked[0 if first_turn else -1] + 1]]
    if not prompt[-1]["content"].strip():
        raise ValueError("the prompt is empty")
    return prompt


def _prompt(record: Any) -> Prompt:
    match record:
        case {"body": dict(request)}:  # A line of OpenAI's batch files.
            return _prompt(request)
        case {"messages": turns} | list(turns):
            return _conversation(turns, first_turn=False)
        case {"conversations": turns} | {"conversation": turns}:
            return _conversation(turns, first_turn=True)
        case {"turns": [text, *_]} | {"prompt": str(text)} | str(text):
            return _conversation([{"role": "user", "content": text}], first_turn=True)
    raise ValueError(
        'expected a string, or an object with "messages", "conversations", "turns" or "prompt", '
        f"found {json.dumps(record)[:80]}"
    )


def read_prompts(path: Path) -> Iterator[Prompt]:
    """Every prompt of the file, in order. The first bad line raises an error that names it."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        raise SglEagleError(
            f"{path} is a {suffix} file. Prompts are plain text, one a line, or JSON or JSON Lines."
        )
    with open_text(path) as file:
        reader = _RecordReader(file)
        is_json = _LOOKS_LIKE_JSON.match(reader.peek(_LOOKAHEAD)) or suffix in _JSON_SUFFIXES
        empty = True
        try:
            for record in reader.records() if is_json else reader.lines():
                empty = False
                yield _prompt(record)
        except ValueError as error:
            raise SglEagleError(f"{path}, line {reader.line}: {error}.") from None
    if empty:
        raise SglEagleError(f"{path} holds no prompts")
