"""A user's file as bytes or text, within the size limits."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from sgl_eagle.common.errors import SglEagleError

MAX_FILE_BYTES = 10**9
MAX_RECORD_CHARACTERS = 8 * 10**6


class FileRecord(NamedTuple):
    """A record and its line, or its row in Parquet. A broken record's value is its ValueError."""

    number: int
    value: Any


class BrokenFileError(Exception):
    """A fault after which no further record can be found. The reader adds the file's name."""


def check_size(path: Path, size: int, state: str = "") -> None:
    if size > MAX_FILE_BYTES:
        raise SglEagleError(
            f"{path} has {state}{size:,} bytes, and the limit is {MAX_FILE_BYTES:,}. "
            "Use a part of it."
        )


def check_record_length(characters: int, place: str) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise BrokenFileError(
            f"{place}: a record may have at most {MAX_RECORD_CHARACTERS:,} characters. Remove it"
        )


def format_suffix(path: Path) -> str:
    """The suffix that names the file's format: `.csv` for `table.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A binary file, unpacked if its name ends in .gz."""
    try:
        with path.open("rb") as file:
            check_size(path, path.stat().st_size)
            if path.suffix.lower() != ".gz":
                yield file
                return
            with gzip.open(file) as unpacked:
                # Unpacking alone is far quicker than parsing, so a bomb is refused in seconds.
                while unpacked.read(1 << 18):
                    check_size(path, unpacked.tell(), "unpacked to ")
                unpacked.seek(0)
                yield unpacked
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SglEagleError(f"{path} is not a whole gzip file ({error}). Pack it again.") from None
    except OSError as error:
        raise SglEagleError(f"cannot read {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A user's file in UTF-8, UTF-16 or UTF-32, with any line ends."""
    try:
        with open_bytes(path) as file:
            # A run that was begun on a UTF-16 or UTF-32 file must still resume.
            encoding = json.detect_encoding(file.peek(4)[:4])
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
    except UnicodeError as error:
        raise SglEagleError(f"{path} is not text ({error}). Save it as UTF-8.") from None
