"""A corpus: conversations as the target's own token ids, in JSON Lines.

The first line is a header with the format's version and how the text was made. Each later line is
one sample, written whole and flushed, so a kill can cost at most an unfinished last line.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.formats import check_same_settings, check_stamp, stamp
from sgl_eagle.datagen.sets import IdSet

FORMAT = "sgl-eagle-corpus"
VERSION = 1


@dataclass(frozen=True)
class Sample:
    id: int
    prompt_ids: list[int]
    response_ids: list[int]
    truncated: bool

    def __post_init__(self) -> None:
        if type(self.id) is not int or not 0 <= self.id < 2**63:
            raise ValueError("id must be a whole number")
        for ids in (self.prompt_ids, self.response_ids):
            if not ids or not all(type(token) is int and token >= 0 for token in ids):
                raise ValueError("prompt_ids and response_ids must be lists of token ids")

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_ids + self.response_ids


def read_header(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as lines:
            first = next((line for line in lines if line.strip()), b"")
    except OSError as error:
        raise SglEagleError(f"cannot read the corpus {path}: {error.strerror}") from None
    return check_stamp(first, path, FORMAT, VERSION, made_by="generate")


def read_samples(path: Path) -> Iterator[Sample]:
    read_header(path)
    with path.open("rb") as lines:
        numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        next(numbered)
        ids = IdSet()
        for number, line in numbered:
            try:
                sample = Sample(**json.loads(line))
                if sample.id in ids:
                    raise ValueError(f"id {sample.id} is used twice")
            except (ValueError, TypeError) as error:
                if isinstance(error, json.JSONDecodeError) and not line.endswith(b"\n"):
                    return
                raise SglEagleError(f"{path}, line {number}: not a sample: {error}") from None
            ids.add(sample.id)
            yield sample


def begun(path: Path) -> bool:
    """Whether the corpus holds a sample. Until it does, a run may change its settings."""
    return path.exists() and path.stat().st_size > 0 and any(read_samples(path))


class CorpusWriter:
    """Appends to a corpus, new or begun with the same settings. A context manager.

    `notes` go into a new header too, but need not be the same to resume.
    """

    def __init__(
        self, path: Path, settings: dict[str, Any], notes: dict[str, Any] | None = None
    ) -> None:
        self._path = path
        self._header = stamp(FORMAT, VERSION, settings)
        self._notes = notes or {}

    def __enter__(self) -> Self:
        path = self._path
        if not begun(path):
            path.write_text(json.dumps(self._header | self._notes) + "\n")
        check_same_settings(read_header(path), self._header, path)
        self._file = path.open("r+b")
        self._end_last_line()
        return self

    def _end_last_line(self) -> None:
        """A last line with no newline is kept if it is whole, and dropped if a kill cut it."""
        last = b""
        for last in self._file:  # noqa: B007
            pass
        if not last.endswith(b"\n"):
            try:
                json.loads(last)
                self._file.write(b"\n")
            except ValueError:
                self._file.truncate(self._file.seek(-len(last), 2))
            self._file.flush()

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, sample: Sample) -> None:
        record = {field.name: getattr(sample, field.name) for field in fields(Sample)}
        self._file.write(json.dumps(record, separators=(",", ":")).encode() + b"\n")
        self._file.flush()
