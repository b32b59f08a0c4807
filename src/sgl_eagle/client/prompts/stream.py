"""The lines or JSON values of a text file, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from sgl_eagle.client.prompts import files
from sgl_eagle.client.prompts.files import BrokenFileError, FileRecord

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# An array of messages is one record, and any other array is many.
MESSAGE_LIST = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")

_READ_CHARACTERS = 1 << 14
_LOOKAHEAD = 200  # Characters that suffice to tell what kind of record starts here.
_LOOKS_LIKE_JSON = re.compile(r'(\[\s*)*\{\s*"|\[\s*"')
# Joining files leaves byte order marks between records.
_SPACE = re.compile(r"[\s\ufeff]*")
_STARTS_NO_VALUE = re.compile(r'[ \t]*[^\s\ufeff"{\[]')


class RecordStream:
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
        return len(self._text) - self._at <= files.MAX_RECORD_CHARACTERS and self._read_more()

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

    def starts_like_json(self) -> bool:
        return bool(_LOOKS_LIKE_JSON.match(self.peek(_LOOKAHEAD)))

    def _check_length(self, end: int) -> None:
        files.check_record_length(end - self._at, f"line {self.line}")

    def _take_line(self) -> str:
        while (end := self._text.find("\n", self._at)) < 0 and self._read_more_of_record():
            pass
        end = len(self._text) if end < 0 else end
        self._check_length(end)
        line, self._at = self._text[self._at : end], end
        return line.rstrip()

    def lines(self) -> Iterator[FileRecord]:
        while self.peek():
            yield FileRecord(self.line, self._take_line())

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return json.JSONDecoder().raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text cannot mend a fault in a finished line.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more_of_record():
                    raise

    def _take_value(self, *, in_array: bool) -> FileRecord:
        """Raises ValueError, and consumes nothing, if the value is not valid."""
        self.peek(_LOOKAHEAD)
        try:
            value, end = self._decode()
            # A key of a broken record would otherwise pass for a prompt.
            if isinstance(value, str) and not in_array and _STARTS_NO_VALUE.match(self._text, end):
                raise json.JSONDecodeError("Extra data", self._text, end)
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
        record = FileRecord(self.line, value)
        self._move(end)
        return record

    def _value_or_broken_line(self) -> FileRecord:
        """JSON Lines go on after a broken line. An indented value has no such place to go on."""
        try:
            return self._take_value(in_array=False)
        except ValueError as error:
            if self._take_line() in ("{", "["):
                raise
            return FileRecord(self.line, error)

    def values(self) -> Iterator[FileRecord]:
        """JSON values one after another, and the items of arrays."""
        try:
            while start := self.peek(_LOOKAHEAD):
                if MESSAGE_LIST.match(start) or not self.skip("["):
                    yield self._value_or_broken_line()
                    continue
                while not self.skip("]"):
                    yield self._take_value(in_array=True)
                    if not self.skip(",") and self.peek() != "]":
                        raise ValueError("not valid JSON: expected , or ] after a record")
        except UnicodeError:
            raise
        except ValueError as error:
            raise BrokenFileError(f"line {self.line}: {error}") from None
