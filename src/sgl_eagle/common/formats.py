"""What every stored format shares: a name, a version, and the settings that made it."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sgl_eagle.common.errors import SglEagleError


def stamp(name: str, version: int, settings: dict[str, Any]) -> dict[str, Any]:
    return {"format": name, "version": version, **settings}


def check_version(header: dict[str, Any], path: Path, newest: int) -> None:
    if header.get("version") not in range(1, newest + 1):
        raise SglEagleError(
            f"{path} has format version {header.get('version')!r}, and this release reads up to "
            f"{newest}. Upgrade sgl-eagle."
        )


def check_stamp(text: bytes, path: Path, name: str, version: int, made_by: str) -> dict[str, Any]:
    """The JSON header `text` of `path`, if it is of this format and no newer than we read."""
    try:
        header = json.loads(text)
    except ValueError:
        header = None
    if not isinstance(header, dict) or header.get("format") != name:
        raise SglEagleError(
            f"{path} was not written by `sgl-eagle drafter {made_by}`: expected a UTF-8 JSON "
            f'header with "format": "{name}"'
        )
    check_version(header, path, version)
    return header


def check_same_settings(found: dict[str, Any], wanted: dict[str, Any], path: Path) -> None:
    """Refuse to resume `path` with other settings, which would mix two data sets."""
    for name, value in wanted.items():
        if name != "version" and found.get(name) != value:
            raise SglEagleError(
                f"{path} was begun with {name} = {found.get(name)}, not {value}. Repeat the "
                "settings to resume it, or choose another --out."
            )


def publish(partial: Path, path: Path) -> None:
    """fsync a finished file and rename it atomically, so that a crash leaves no half at `path`."""
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


@contextlib.contextmanager
def exclusive(out: Path) -> Iterator[None]:
    """Lock `out` against other runs, and report a full disk or a bad path in one message."""
    out = out.absolute()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(out.with_name(f".{out.name}.lock"), timeout=0):
            yield
    except Timeout:
        raise SglEagleError(f"another run is writing {out}") from None
    except OSError as error:
        raise SglEagleError(f"cannot write {out}: {error}") from None
