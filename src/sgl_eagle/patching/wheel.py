"""A pristine SGLang in a wheel, read without unpacking it."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from email.message import Message
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.tags import parse_tag

from sgl_eagle.patching import releases
from sgl_eagle.patching.errors import SourceError
from sgl_eagle.patching.manifest import File
from sgl_eagle.patching.pristine import SglangSource


class Wheel(SglangSource):
    def __init__(self, path: Path, origin: str, digest: str | None = None) -> None:
        self.path = path
        self._digest = digest
        with self._reading():
            self._archive = zipfile.ZipFile(path)
            names = self._archive.namelist()
            folders = {name.partition("/")[0] for name in names}
            infos = [folder for folder in folders if folder.endswith(".dist-info")]
            if len(infos) != 1 or "sglang/__init__.py" not in names:
                raise SourceError(
                    f"{path} is not an SGLang wheel: expected sglang/ and one dist-info in it."
                )
            if outside := [name for name in names if ".." in name.split("/")]:
                raise SourceError(f"{path} is not a valid wheel: it holds the path {outside[0]}.")
            self._info = infos[0]
            version = self._headers("METADATA").get("Version", "")
            self._require_runnable(self._headers("WHEEL").get_all("Tag", []))
        super().__init__(path, version, origin)

    def digest(self) -> str:
        with self._reading():
            return self._digest or releases.sha256(self.path)

    def read(self, file: str) -> bytes | None:
        with self._reading():
            try:
                return self._archive.read(f"sglang/{file}")
            except KeyError:
                return None

    def files(self) -> Iterator[File]:
        for entry in self._archive.infolist():
            name = entry.filename
            wanted = name.startswith(("sglang/", f"{self._info}/"))
            if wanted and not entry.is_dir() and name != f"{self._info}/RECORD":
                with self._reading():
                    content = self._archive.read(entry)
                yield File(name, content, executable=bool(entry.external_attr >> 16 & 0o100))

    def _headers(self, name: str) -> Message:
        return BytesHeaderParser().parsebytes(self._archive.read(f"{self._info}/{name}"))

    def _require_runnable(self, tags: list[str]) -> None:
        offered = {str(tag) for group in tags for tag in parse_tag(group)}
        if offered.isdisjoint(releases.runnable_tags()):
            raise SourceError(
                f"{self.path} is built for {', '.join(tags)}, but this is "
                f"{releases.this_platform()}. Pass the wheel for this interpreter."
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
            raise SourceError(
                f"{self.path} is not a wheel, or is truncated or damaged ({error}). "
                "Download it again."
            ) from error
        except OSError as error:
            raise SourceError(f"cannot read {self.path}: {error}") from error
