"""A pristine SGLang in a folder: an installation, an unpacked wheel or a checkout."""

import hashlib
import os
import re
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from sgl_eagle.common import cache
from sgl_eagle.patching import releases
from sgl_eagle.patching.errors import SourceError
from sgl_eagle.patching.manifest import File
from sgl_eagle.patching.pristine import SglangSource


def is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file() and (folder / "srt").is_dir()


class Folder(SglangSource):
    """The `sglang` package at `path`. An editable install passes the metadata that lies apart."""

    def __init__(self, path: Path, origin: str, dist: metadata.Distribution | None = None) -> None:
        self.path = path
        beside = metadata.distributions(name="sglang", path=[str(path.parent)])
        self._dist = next(iter(beside), dist)
        super().__init__(path, self._find_version(), origin)

    def digest(self) -> str:
        """Hash the content. The hash is cached under the size and times of every file."""
        with self._reading():
            listing = sorted(_walk(str(self.path), ""))
        self._require_runnable([name for name, _ in listing])
        stats = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in listing]
        key = repr((self.path, stats, list(self._dist_info())))
        memo = cache.cache_dir() / "digests" / hashlib.sha256(key.encode()).hexdigest()
        with suppress(OSError, ValueError):
            if len(known := memo.read_text(encoding="ascii")) == 64:
                return known
        digest = hashlib.sha256()
        for file in self.files():
            digest.update(repr((file.path, len(file.content), file.executable)).encode())
            digest.update(file.content)
        with suppress(OSError):  # A read-only cache may still hold the tree.
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest.hexdigest(), encoding="ascii")
        return digest.hexdigest()

    def read(self, file: str) -> bytes | None:
        with self._reading():
            path = self.path / file
            return path.read_bytes() if path.is_file() else None

    def files(self) -> Iterator[File]:
        with self._reading():
            for name, status in sorted(_walk(str(self.path), "")):
                content = (self.path / name).read_bytes()
                yield File(f"sglang/{name}", content, executable=bool(status.st_mode & 0o100))
        yield from self._dist_info()

    def _dist_info(self) -> Iterator[File]:
        texts = {"METADATA": f"Metadata-Version: 2.1\nName: sglang\nVersion: {self.version}\n"}
        if self._dist and self._dist.version == self.version:
            for name in ("METADATA", "entry_points.txt", "top_level.txt"):
                if text := self._dist.read_text(name):
                    texts[name] = text
        for name, text in texts.items():
            yield File(f"sglang-{self.version}.dist-info/{name}", text.encode())

    def _find_version(self) -> str:
        """Look where `sglang.version` would, without running it."""
        pattern = rb"""^__version__ = (?:version = )?["'](.+?)["']"""
        for name in ("_version.py", "version.py"):
            if match := re.search(pattern, self.read(name) or b"", re.MULTILINE):
                return match[1].decode(errors="replace")
        if self._dist and self._dist.version:
            return self._dist.version
        raise SourceError(
            f"cannot tell which SGLang version {self.path} is: it has no _version.py and no "
            "dist-info. Install it with `pip install --no-deps -e`, or pass a wheel."
        )

    def _require_runnable(self, names: list[str]) -> None:
        native = [name for name in names if name.endswith(".so") and ".cpython-" in name]
        suffix = sysconfig.get_config_var("EXT_SUFFIX")
        if native and not any(name.endswith(suffix) for name in native):
            raise SourceError(
                f"{self.path} is built for another interpreter: it holds {native[0]}, but this is "
                f"{releases.this_platform()}. Pass an SGLang built for this interpreter."
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SourceError(f"cannot read SGLang in {self.path}: {error}") from error


def _walk(folder: str, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
    """Links are followed, so that the copy holds none through which to write to the source."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file():
                yield prefix + entry.name, entry.stat()
            elif entry.is_dir() and entry.name != "__pycache__":
                yield from _walk(entry.path, f"{prefix}{entry.name}/")
