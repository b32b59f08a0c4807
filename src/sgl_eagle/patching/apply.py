"""Apply a series to a source in memory, and report every edit that does not fit."""

import warnings
from dataclasses import dataclass, field

import libcst as cst

from sgl_eagle.patching.codemod import apply_edit
from sgl_eagle.patching.edits import Edit
from sgl_eagle.patching.errors import PatchError, SourceError
from sgl_eagle.patching.pristine import SglangSource
from sgl_eagle.patching.series import Series

_SYNTAX_ERRORS = (SyntaxError, cst.ParserSyntaxError, cst.CSTValidationError)


@dataclass(frozen=True)
class Misfit:
    """An edit that cannot be made. `found` is None where the search could not run."""

    patch: str
    edit: Edit
    found: int | None
    reason: str = ""

    def __str__(self) -> str:
        edit = self.edit
        place = f"{edit.file}, in {edit.scope}" if edit.scope else edit.file
        counts = f"found {self.found or 0}, expected {edit.expected}"
        reason = f" ({self.reason})" if self.reason else ""
        return f"{self.patch}: {place}: {type(edit).__name__} `{edit.target}`: {counts}{reason}"


@dataclass
class Outcome:
    """The new bytes of each changed file. They are complete only if there are no misfits."""

    files: dict[str, bytes] = field(default_factory=dict)
    misfits: list[Misfit] = field(default_factory=list)


def apply_series(source: SglangSource, series: Series) -> dict[str, bytes]:
    """The new bytes of each file that `series` changes. Raises unless every edit fits."""
    outcome = try_series(source, series)
    if outcome.misfits:
        raise PatchError(
            f"the patch series does not fit {source}:\n"
            + "".join(f"  {misfit}\n" for misfit in outcome.misfits)
            + "Pass an unmodified SGLang with --sglang, or update these patches."
        )
    return outcome.files


def try_series(source: SglangSource, series: Series) -> Outcome:
    """Try every patch of `series`, whatever its version range, and carry on past misfits.

    An edit with a range of its own is one of several forms, so only the source's form is tried.
    """
    by_file: dict[str, list[tuple[str, Edit]]] = {}
    for name, patch in series.items():
        for edit in patch.edits_for(source.version):
            by_file.setdefault(edit.file, []).append((name, edit))
    outcome = Outcome()
    with warnings.catch_warnings():
        # Parsing warns of upstream's invalid escapes, which are not the user's to fix.
        warnings.simplefilter("ignore")
        for file, steps in by_file.items():
            _patch_file(source, file, steps, outcome)
    outcome.misfits.sort(key=lambda misfit: list(series).index(misfit.patch))
    return outcome


def _patch_file(
    source: SglangSource, file: str, steps: list[tuple[str, Edit]], outcome: Outcome
) -> None:
    try:
        module = _parse(source, file)
    except PatchError as error:
        outcome.misfits += [Misfit(name, edit, None, str(error)) for name, edit in steps]
        return
    history = []
    for name, edit in steps:
        try:
            edited, found = apply_edit(module, edit)
        except _SYNTAX_ERRORS as error:
            reason = f"invalid anchor or code: {str(error).splitlines()[0]}"
            outcome.misfits.append(Misfit(name, edit, None, reason))
            continue
        if found == edit.expected:
            module = edited
            history.append((name, edit, module))
        else:
            reason = "no such scope" if found is None else ""
            outcome.misfits.append(Misfit(name, edit, found, reason))
    try:
        outcome.files[file] = _compiled(module, file)
    except (SyntaxError, UnicodeError):
        # Compiling after each edit is slow, so it is done only to find the one to blame.
        for name, edit, module in history:
            try:
                _compiled(module, file)
            except (SyntaxError, UnicodeError) as error:
                reason = f"the result does not compile: {error}"
                outcome.misfits.append(Misfit(name, edit, edit.expected, reason))
                return


def _parse(source: SglangSource, file: str) -> cst.Module:
    pristine = source.read(file)
    if pristine is None:
        raise PatchError("no such file")
    # This catches a source that got the output of `patch diff`, and so has no manifest.
    if b"sgl_eagle" in pristine:
        raise SourceError(
            f"{source} is already patched: {file} mentions sgl_eagle. "
            "Reinstall SGLang, or pass an unmodified one with --sglang."
        )
    try:
        module = cst.parse_module(pristine)
    except (*_SYNTAX_ERRORS, UnicodeError) as error:
        raise PatchError(f"the file does not parse: {str(error).splitlines()[0]}") from error
    if module.bytes != pristine:
        raise PatchError("libcst cannot reproduce the file byte for byte")
    return module


def _compiled(module: cst.Module, file: str) -> bytes:
    code = module.bytes
    compile(code, file, "exec", dont_inherit=True)
    return code
