"""Find the pristine SGLang."""

import os
import sys
from collections.abc import Iterator
from importlib import machinery, metadata
from pathlib import Path

from packaging.version import InvalidVersion, Version

from sgl_eagle.common import cache
from sgl_eagle.common.errors import UsageError
from sgl_eagle.patching import releases
from sgl_eagle.patching.errors import SourceError
from sgl_eagle.patching.folder import Folder, is_package
from sgl_eagle.patching.manifest import MANIFEST
from sgl_eagle.patching.pristine import SglangSource
from sgl_eagle.patching.wheel import Wheel

__all__ = ["SglangSource", "find_source", "needs_download"]


def find_source(spec: str | None = None, *, any_release: bool = False) -> SglangSource:
    """The SGLang that `spec` names: a version, a wheel or a folder.

    Without `spec`: the one in SGL_EAGLE_SGLANG, else the installed one, else the pinned wheel.
    A version that is not supported has no pinned hash, so only `any_release` downloads it.
    """
    spec = spec or os.environ.get("SGL_EAGLE_SGLANG")
    try:
        if not spec:
            return _installed() or _release(releases.DEFAULT_VERSION)
        path = Path(spec).expanduser().resolve()
        if path.is_dir():
            return _folder(path)
        if path.is_file():
            return Wheel(path, f"wheel {path}")
        version = _version(spec)
        if not any_release:
            releases.require_supported(version, "as requested")
        return _release(version)
    except OSError as error:
        raise SourceError(f"cannot read SGLang: {error}") from error


def needs_download(spec: str | None = None) -> bool:
    """Whether `find_source` would have to fetch a wheel."""
    spec = spec or os.environ.get("SGL_EAGLE_SGLANG")
    if Path(spec).expanduser().exists() if spec else _installed():
        return False
    version = _version(spec) if spec else releases.DEFAULT_VERSION
    cached = any(wheel.name.startswith(f"sglang-{version}-") for wheel in cache.entries("wheels"))
    return releases.is_supported(version) and not cached


def _version(spec: str) -> str:
    try:
        return Version(spec).public
    except InvalidVersion:
        raise UsageError(
            f"cannot find SGLang at {spec!r}: --sglang and SGL_EAGLE_SGLANG take a version such as "
            f"{releases.DEFAULT_VERSION}, or the path of an existing wheel or folder."
        ) from None


def _release(version: str) -> SglangSource:
    path, digest = releases.fetch_wheel(version)
    return Wheel(path, "pinned wheel" if version in releases.PINS else "unpinned wheel", digest)


def _folder(path: Path) -> SglangSource:
    for package in (path, path / "sglang", path / "python" / "sglang"):
        if is_package(package):
            return Folder(package, f"folder {package}")
    raise SourceError(
        f"{path} holds no SGLang: expected the sglang package itself, sglang/ or python/sglang/."
    )


def _installed() -> SglangSource | None:
    for package in _importable():
        if is_package(package) and not _is_patched(package):
            unpatched = [entry for entry in sys.path if not _is_patched(Path(entry, "sglang"))]
            dist = next(iter(metadata.distributions(name="sglang", path=unpatched)), None)
            return Folder(package.resolve(), f"installed in {package.absolute().parent}", dist)
    return None


def _importable() -> Iterator[Path]:
    """Every place from which `import sglang` could load, in order, not only the first."""
    for entry in sys.path:
        yield Path(entry, "sglang")
    # An editable install may have a finder of its own instead of an entry on the path.
    for finder in sys.meta_path:
        if finder is not machinery.PathFinder and hasattr(finder, "find_spec"):
            found = finder.find_spec("sglang", None)
            if found and found.origin:
                yield Path(found.origin).parent


def _is_patched(package: Path) -> bool:
    return (package / MANIFEST).exists()
