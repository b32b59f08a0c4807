"""Build, publish, hold and remove the patched trees in the cache."""

import fcntl
import hashlib
import os
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sgl_eagle.common import cache
from sgl_eagle.common.cache import CacheError
from sgl_eagle.common.console import say
from sgl_eagle.patching import manifest, releases
from sgl_eagle.patching.pristine import SglangSource
from sgl_eagle.patching.series import Series, load_series, select

# Raise this whenever the same source and series would give a different tree.
_FORMAT = 1


def tree_places(source: SglangSource, series: Series) -> list[Path]:
    """Where the tree is if it has been built. It is built in the last."""
    name = f"sglang-{source.version}-{_key(source, series)}"
    return [folder / "trees" / name for folder in cache.readable_caches()]


def patched_tree(source: SglangSource, series: Series | None = None) -> Path:
    """The folder to put on PYTHONPATH, built now unless a cache holds it undamaged."""
    releases.require_supported(source.version, source.origin)
    series = select(load_series() if series is None else series, source.version)
    for tree in tree_places(source, series):
        if manifest.find_damage(tree) is None:
            return tree
    with cache.staging() as folder:
        # Another process may have built it while this one waited for the lock.
        if damage := manifest.find_damage(tree):
            if os.path.lexists(tree):
                say(f"the cached tree {tree} is damaged ({damage}); rebuilding it")
            _build(source, series, folder / "new")
            _publish(folder / "new", tree, discard=folder / "old")
    return tree


@contextmanager
def in_use(tree: Path) -> Iterator[None]:
    """Keep `clean` away from `tree`. Any number of processes can hold it at once."""
    with ExitStack() as stack:
        try:
            # The lock is opened read-only, so that a read-only cache can serve a tree.
            lock = os.open(_lock_file(tree), os.O_RDONLY | os.O_CREAT, 0o666)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_SH)
            tree.stat()  # `clean` may have got there first.
        except OSError as error:
            raise CacheError(f"cannot hold the patched tree {tree}: {error}. Try again.") from error
        yield


def clean() -> tuple[list[Path], list[Path]]:
    """Delete what the engine has cached. Returns what went, and the trees that are in use."""
    removed: list[Path] = []
    kept: list[Path] = []
    if not cache.cache_dir().exists():
        return removed, kept
    with cache.staging() as folder:
        for tree in cache.entries("trees"):
            (removed if _withdraw(tree, folder / tree.name) else kept).append(tree)
        for wheel in cache.entries("wheels"):
            wheel.unlink()
            removed.append(wheel)
        for memo in cache.entries("digests"):
            memo.unlink()
    return removed, kept


def _key(source: SglangSource, series: Series) -> str:
    edits = [(name, patch.edits_for(source.version)) for name, patch in series.items()]
    parts = (_FORMAT, sysconfig.get_config_var("SOABI"), source.digest(), edits)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _build(source: SglangSource, series: Series, folder: Path) -> None:
    from sgl_eagle.patching.apply import apply_series  # Brings in libcst, which only a build needs.

    say(f"patching {source}")
    changed = {f"sglang/{file}": code for file, code in apply_series(source, series).items()}
    files = (file._replace(content=changed.get(file.path, file.content)) for file in source.files())
    manifest.write_tree(folder, files)


def _publish(built: Path, tree: Path, discard: Path) -> None:
    tree.parent.mkdir(exist_ok=True)
    if os.path.lexists(tree):
        tree.rename(discard)
    _lock_file(tree).touch()
    built.rename(tree)


def _withdraw(tree: Path, discard: Path) -> bool:
    """Move `tree` away in one step, so that nobody sees it half deleted, unless it is in use."""
    with _lock_file(tree).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        tree.rename(discard)
        _lock_file(tree).unlink()
    return True


def _lock_file(tree: Path) -> Path:
    # The lock lies beside the tree, so that a server's hold outlives a damaged tree's rebuild.
    return tree.with_name(f"{tree.name}.lock")
