"""The cache folder, its lock, and the staging area in which everything is built."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from sgl_eagle.common.console import say
from sgl_eagle.common.errors import SglEagleError

# The names that patching creates, by folder. Nothing else is deleted, as the cache may be shared.
_OWN_NAMES = {
    "trees": r"sglang-.+-[0-9a-f]{16}",
    "wheels": r"sglang-.+\.whl",
    "digests": r"[0-9a-f]{64}",
    "staging": r"sgl-eagle-\w{8}",
}


class CacheError(SglEagleError):
    """The cache folder cannot be used."""


def cache_dir() -> Path:
    folder = os.environ.get("SGL_EAGLE_CACHE") or platformdirs.user_cache_dir("sgl-eagle")
    return Path(folder).expanduser().absolute()


def readable_caches() -> list[Path]:
    """The caches to search for a patched tree: an image's prebuilt one, then the user's."""
    prebuilt = os.environ.get("SGL_EAGLE_READONLY_CACHE")
    return [*([Path(prebuilt).expanduser().absolute()] if prebuilt else []), cache_dir()]


def entries(folder: str) -> list[Path]:
    """What patching has created in one of the cache's folders."""
    paths = (cache_dir() / folder).glob("*")
    return sorted(path for path in paths if re.fullmatch(_OWN_NAMES[folder], path.name))


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, then rename its files into `folder`, with the config last.

    Servers that start together each write their own copy, and none sees half a file.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            yield Path(scratch)
            for file in sorted(Path(scratch).iterdir(), key=lambda f: f.name == "config.json"):
                file.replace(folder / file.name)
    except OSError as error:
        raise CacheError(
            f"cannot write {folder}: {error}. Set SGL_EAGLE_CACHE to a writable folder."
        ) from None


@contextmanager
def staging() -> Iterator[Path]:
    """Lock the cache and yield an empty folder in it, from which a rename is atomic."""
    import filelock  # Slow to import, and a cached start takes no lock.

    root = cache_dir()
    try:
        (root / "staging").mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(root / "patching.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            say(f"waiting for another process that is writing to {root}")
            lock.acquire()
        try:
            # Only the lock's holder stages, so whatever is here was left by a killed process.
            for leftover in entries("staging"):
                shutil.rmtree(leftover, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix="sgl-eagle-", dir=root / "staging") as folder:
                yield Path(folder)
        finally:
            lock.release()
    except OSError as error:
        raise CacheError(
            f"cannot write to the cache folder {root}: {error}. "
            "Set SGL_EAGLE_CACHE to a writable folder with 300 MB free."
        ) from error
