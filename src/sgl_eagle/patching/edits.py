"""The edits that a patch can declare. They are plain data: `codemod` carries them out."""

from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, Self

from packaging.specifiers import SpecifierSet
from packaging.version import Version


@dataclass(frozen=True, kw_only=True)
class Edit:
    """A change to `file` (relative to the `sglang` package), within `scope`.

    A scope is a dotted path of classes and functions. The empty scope is the whole module.
    `versions` limits the edit to some of the SGLang versions that its patch is for.
    """

    file: str
    scope: str = ""
    versions: str = ""

    def __post_init__(self) -> None:
        SpecifierSet(self.versions)
        path = PurePosixPath(self.file)
        if path.is_absolute() or ".." in path.parts or str(path) != self.file:
            raise ValueError(f"file {self.file!r} must be a plain path such as 'srt/utils.py'")
        if self.expected < 1:
            raise ValueError(f"count is {self.expected}, but an edit must match at least once")

    def is_for(self, version: str) -> bool:
        # By its own number, 1.0rc1 would be neither "<1" nor ">=1".
        return Version(version).base_version in SpecifierSet(self.versions)

    def before(self, version: str, **changes: Any) -> tuple[Self, Self]:
        """This edit from `version` on, and the same with `changes` for earlier versions."""
        older = replace(self, versions=f"<{version}", **changes)
        return replace(self, versions=f">={version}"), older

    @property
    def target(self) -> str:
        """What the edit looks for, in one line."""
        return self.scope or "the module"

    @property
    def expected(self) -> int:
        """How many times the target must be found."""
        return 1


@dataclass(frozen=True, kw_only=True)
class AnchoredEdit(Edit):
    """An edit at each of exactly `count` places whose syntax matches `anchor`."""

    anchor: str
    code: str
    count: int = 1

    @property
    def target(self) -> str:
        return " ".join(self.anchor.split())

    @property
    def expected(self) -> int:
        return self.count


@dataclass(frozen=True, kw_only=True)
class InsertBefore(AnchoredEdit):
    """Put `code` before the statement `anchor`."""


@dataclass(frozen=True, kw_only=True)
class InsertAfter(AnchoredEdit):
    """Put `code` after the statement `anchor`."""


@dataclass(frozen=True, kw_only=True)
class ReplaceStatement(AnchoredEdit):
    """Put `code` in place of the statement `anchor`."""


@dataclass(frozen=True, kw_only=True)
class ReplaceExpression(AnchoredEdit):
    """Put `code` in place of the expression `anchor`, wherever its value is read."""


@dataclass(frozen=True, kw_only=True)
class AddArgument(AnchoredEdit):
    """Pass `code`, a keyword argument, to the call `anchor`."""


@dataclass(frozen=True, kw_only=True)
class Prepend(Edit):
    """Put `code` at the start of the scope's body, after its docstring and `__future__` imports."""

    code: str


@dataclass(frozen=True, kw_only=True)
class Append(Edit):
    """Put `code` at the end of the scope's body."""

    code: str


@dataclass(frozen=True, kw_only=True)
class SwapImport(Edit):
    """Turn `from <module> import ...` into `from <to> import ...`, keeping names and aliases."""

    module: str
    to: str
    count: int = 1

    @property
    def target(self) -> str:
        return f"from {self.module} import ..."

    @property
    def expected(self) -> int:
        return self.count
