"""A patch, and the ordered series that the `series` file makes of the patch modules."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.resources import files

from packaging.specifiers import SpecifierSet

from sgl_eagle.patching.edits import Edit
from sgl_eagle.patching.errors import SeriesError
from sgl_eagle.patching.releases import file_in


@dataclass(frozen=True, kw_only=True)
class Patch:
    """One change to SGLang: why it exists, which versions it is for and whether upstream has it."""

    purpose: str
    versions: str
    upstream: str
    edits: tuple[Edit, ...]

    def __post_init__(self) -> None:
        SpecifierSet(self.versions)
        edits = self.edits if isinstance(self.edits, tuple | list) else ()
        if not edits or not all(isinstance(edit, Edit) for edit in edits):
            raise ValueError("edits must be a tuple of at least one edit")

    def is_for(self, version: str) -> bool:
        return SpecifierSet(self.versions).contains(version, prereleases=True)

    def edits_for(self, version: str) -> list[Edit]:
        """The edits that apply to `version`, each naming its file as that version does."""
        edits = (edit for edit in self.edits if edit.is_for(version))
        return [replace(edit, file=file_in(version, edit.file)) for edit in edits]


# Patches by name, in the order in which they apply.
Series = Mapping[str, Patch]


def load_series(package: str = "sgl_eagle.patches") -> Series:
    """Read `series` in `package`, which must list each of the package's modules exactly once."""
    folder = files(package)
    try:
        lines = (folder / "series").read_text(encoding="utf-8").splitlines()
    except OSError as error:
        raise SeriesError(f"cannot read the patch series of {package}: {error}") from error
    names = [name for line in lines if (name := line.partition("#")[0].strip())]
    modules = [module.name for module in pkgutil.iter_modules([str(folder)])]
    faults = [
        *(f"{name} is listed twice" for name in modules if names.count(name) > 1),
        *(f"{name} is listed but {name}.py is missing" for name in names if name not in modules),
        *(f"{name}.py is not listed" for name in modules if name not in names),
    ]
    if faults:
        raise SeriesError(f"{folder / 'series'} must name each patch once: {'; '.join(faults)}")
    return {name: _load_patch(package, name) for name in names}


def select(series: Series, *versions: str) -> Series:
    """The patches that are for any of `versions`."""
    return {name: patch for name, patch in series.items() if any(map(patch.is_for, versions))}


def _load_patch(package: str, name: str) -> Patch:
    try:
        module = importlib.import_module(f"{package}.{name}")
    except (ImportError, NameError, SyntaxError, TypeError, ValueError) as error:
        raise SeriesError(f"patch {name} is declared wrongly: {error}") from error
    patch = getattr(module, "PATCH", None)
    if not isinstance(patch, Patch):
        raise SeriesError(f"patch {name} must define PATCH = Patch(...)")
    return patch
