"""The fields of a record, checked. A ValueError in this package means: skip the record."""

import json
import re
from collections.abc import Iterable
from typing import Any

# `open_text` turns undecodable bytes into lone surrogates.
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")


def unexpected(expected: str, found: Any) -> ValueError:
    return ValueError(f"expected {expected}, found {json.dumps(found, default=repr)[:60]}")


def no_such_field(wanted: Iterable[str], found: Iterable[str]) -> str:
    return (
        f"expected the prompt in {'/'.join(wanted)}, found only {', '.join(found)!r:.200}. "
        "Name its column or field with --prompt-column"
    )


def checked_text(value: Any) -> str:
    if not isinstance(value, str):
        raise unexpected("a message's text", value)
    if _NOT_TEXT.search(value):
        raise ValueError("it holds bytes that are not text. Save the file as UTF-8")
    return value


def decoded(value: Any, kind: type, expected: str) -> Any:
    """A list or an object, which tables and LLaMA-Factory store as a string of JSON."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise unexpected(f"{expected} as JSON", value) from None
    if not isinstance(parsed, kind):
        raise unexpected(expected, value)
    return parsed


def filled(fields: dict[str, Any]) -> dict[str, Any]:
    """Without the fields that tables leave blank: null, empty, or the NaN that pandas writes."""
    return {k: v for k, v in fields.items() if v not in (None, "", [], {}, "[]") and v == v}


def refuse_media(fields: dict[str, Any]) -> None:
    for name in _MEDIA:
        if fields.get(name):
            raise ValueError(f'it has "{name}", and only text can be sent')
