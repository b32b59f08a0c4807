"""A prompt file's conversations, with a warning for whatever in it is not used."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sgl_eagle.client.prompts.conversation import Conversation
from sgl_eagle.client.prompts.files import BrokenFileError, FileRecord, format_suffix, open_text
from sgl_eagle.client.prompts.forms import PROMPT_FIELDS, read_record
from sgl_eagle.client.prompts.stream import JSON_SUFFIXES, RecordStream
from sgl_eagle.client.prompts.tables import csv_records, parquet_records
from sgl_eagle.common.console import say
from sgl_eagle.common.errors import SglEagleError

PLACES_NAMED = 10
CAUSES_NAMED = 10
# A file of the wrong kind is refused after this many records, and not read to its end.
UNUSABLE_AT_START = 1000
_UNSUPPORTED = (".xlsx", ".xls", ".arrow", ".zip", ".tar", ".zst", ".bz2", ".xz", ".yaml", ".yml")
_HEAD_CHARACTERS = 1 << 16


@dataclass
class _Places:
    count: int = 0
    first: list[int] = field(default_factory=list)


class _Tally:
    """Counts records by cause, and keeps the first few numbers of the first few causes."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._places: dict[str, _Places] = {}
        self.total = 0

    def add(self, cause: str, number: int) -> None:
        self.total += 1
        if cause not in self._places and len(self._places) >= CAUSES_NAMED:
            cause = "other causes"
        places = self._places.setdefault(cause, _Places())
        places.count += 1
        if len(places.first) < PLACES_NAMED:
            places.first.append(number)

    def __str__(self) -> str:
        text = ""
        for cause, places in self._places.items():
            unnamed = places.count - len(places.first)
            numbers = ", ".join(map(str, places.first)) + f" and {unnamed:,} more" * bool(unnamed)
            text += f"\n  {self._unit}{'s' * (places.count > 1)} {numbers}: {cause}."
        return text


def _holds_records(head: str, wanted: tuple[str, ...]) -> bool:
    """Whether a .txt file that starts like JSON is prompt records, and not prompts about JSON."""
    lines = [line.strip() for line in head.split("\n") if line.strip()]
    if len(head) == _HEAD_CHARACTERS:
        lines.pop()  # It is cut off.
    if not lines or lines[0].endswith(("[", "{", ",")):
        return True
    named = re.compile(rf'"({"|".join(map(re.escape, wanted))})"\s*:')
    arrays = sum(line[0] + line[-1] == "[]" for line in lines)
    objects = sum(line[0] + line[-1] == "{}" and bool(named.search(line)) for line in lines)
    return 2 * (arrays + objects) >= len(lines)


def _records(path: Path, column: str | None) -> Iterator[FileRecord]:
    suffix, wanted = format_suffix(path), (column,) if column else PROMPT_FIELDS
    if suffix in _UNSUPPORTED:
        raise SglEagleError(
            f"{path} is a {suffix} file. Save the prompts as text, JSON, JSON Lines, CSV, TSV or "
            "Parquet, plain or in gzip."
        )
    if suffix == ".parquet":
        yield from parquet_records(path, wanted)
        return
    with open_text(path) as file:
        if suffix in (".csv", ".tsv"):
            yield from csv_records(file, suffix, wanted)
            return
        stream = RecordStream(file)
        is_json = stream.starts_like_json() and (
            suffix != ".txt" or _holds_records(stream.peek(_HEAD_CHARACTERS), wanted)
        )
        yield from stream.values() if is_json or suffix in JSON_SUFFIXES else stream.lines()


def _read(path: Path, column: str | None, whole: bool) -> Iterator[Conversation]:
    unit = "row" if format_suffix(path) == ".parquet" else "line"
    usable, skipped, partial = 0, _Tally(unit), _Tally(unit)
    try:
        for number, record in _records(path, column):
            left_out: set[str] = set()
            try:
                if isinstance(record, ValueError):
                    raise record
                conversation = read_record(record, column, whole, left_out)
            # TypeError is json's, for a Parquet value that JSON has no form of.
            except (ValueError, TypeError, RecursionError) as error:
                skipped.add(str(error), number)
                if not usable and skipped.total == UNUSABLE_AT_START:
                    raise SglEagleError(
                        f"{path}: its first {skipped.total:,} records are all unusable:{skipped}"
                    ) from None
                continue
            usable += 1
            for what in sorted(left_out):
                partial.add(what, number)
            yield conversation
    except BrokenFileError as error:
        raise SglEagleError(f"{path}, {error}.") from None
    share = f"{skipped.total:,} of {skipped.total + usable:,} records"
    if not usable:
        raise SglEagleError(
            f"{path} holds no prompts" + f" that can be used:{skipped}" * bool(skipped.total)
        )
    if skipped.total > usable:
        raise SglEagleError(
            f"{path}: {share} are unusable, and at most half may be. Mend or remove them:{skipped}"
        )
    if skipped.total:
        say(f"warning: {path}: skipped {share}:{skipped}")
    if partial.total:
        say(f"warning: {path}: these parts of its records are not sent:{partial}")


def read_conversations(path: Path, column: str | None = None) -> Iterator[Conversation]:
    """Each whole conversation of the file, in order, with its logged replies.

    Warnings, and the refusal of a mostly unusable file, come when the iterator is exhausted.
    """
    return _read(path, column, whole=True)


def read_prompts(path: Path, column: str | None = None) -> Iterator[Conversation]:
    """As `read_conversations`, but each one ends before the reply that the model is to write."""
    return _read(path, column, whole=False)
