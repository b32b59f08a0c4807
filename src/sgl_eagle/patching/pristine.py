"""What the engine needs of a pristine SGLang, whether it is a wheel or a folder."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from packaging.version import InvalidVersion, Version

from sgl_eagle.patching.errors import SourceError
from sgl_eagle.patching.manifest import MANIFEST, File


class SglangSource(ABC):
    """A pristine SGLang. It is only ever read."""

    def __init__(self, path: Path, version: str, origin: str) -> None:
        try:
            self.version = str(Version(version))
        except InvalidVersion:
            raise SourceError(f"{path} gives {version!r} as its version, which is none") from None
        self.path = path
        self.origin = origin
        if self.read(MANIFEST) is not None:
            raise SourceError(
                f"{self} is already patched by sgl-eagle. Pass an unmodified SGLang with --sglang."
            )

    def __str__(self) -> str:
        return f"SGLang {self.version} ({self.origin})"

    @abstractmethod
    def digest(self) -> str:
        """A hash that changes whenever the content does."""

    @abstractmethod
    def read(self, file: str) -> bytes | None:
        """A file, by its path within the `sglang` package, or None if there is no such file."""

    @abstractmethod
    def files(self) -> Iterator[File]:
        """The package and its dist-info, less the RECORD that patching would make untrue."""
