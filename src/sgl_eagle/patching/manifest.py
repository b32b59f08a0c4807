"""The record of a tree's files: it marks the tree as patched, and shows when it is damaged."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# The manifest lies inside the package, so that a copy of the package is still known to be patched.
MANIFEST = "sgl-eagle-manifest.json"

# Every file is dated 2000-01-01, so any later write shows in a stat. A whole second survives the
# archives and image layers that drop fractions.
_STAMP = 946_684_800


class File(NamedTuple):
    path: str  # relative to the tree: "sglang/srt/utils.py"
    content: bytes
    executable: bool = False


def write_tree(tree: Path, files: Iterable[File]) -> None:
    records = {}
    for file in files:
        path = tree / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.content)
        if file.executable:
            path.chmod(path.stat().st_mode | 0o111)
        os.utime(path, (_STAMP, _STAMP))
        records[file.path] = (len(file.content), hashlib.sha256(file.content).hexdigest())
    (tree / "sglang" / MANIFEST).write_text(json.dumps(records), encoding="utf-8")


def find_damage(tree: Path) -> str | None:
    """Name the first file that is not as written. Added files, such as bytecode, are fine."""
    try:
        records = json.loads((tree / "sglang" / MANIFEST).read_bytes())
        files = [(path, size, digest) for path, (size, digest) in records.items()]
    except (OSError, ValueError, TypeError, AttributeError):
        files = []
    if not files:
        return "its manifest is unreadable"
    for path, size, digest in files:
        try:
            # Building thousands of Path objects would cost more than the system calls.
            status = os.stat(f"{tree}/{path}")  # noqa: PTH116
            if status.st_size != size or (
                status.st_mtime != _STAMP
                and hashlib.sha256((tree / path).read_bytes()).hexdigest() != digest
            ):
                return f"{path} was changed"
        except OSError:
            return f"{path} is missing"
    return None
