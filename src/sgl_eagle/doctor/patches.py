"""Which SGLang would be patched, and whether the series fits it. Nothing is fetched or built."""

import os
from collections.abc import Iterator

from sgl_eagle.common.errors import SglEagleError, UsageError
from sgl_eagle.doctor.diagnosis import Diagnosis
from sgl_eagle.patching import manifest, releases
from sgl_eagle.patching.series import load_series, select
from sgl_eagle.patching.source import SglangSource, find_source, needs_download
from sgl_eagle.patching.tree import tree_places

_PINNED = f"Install SGLang {releases.DEFAULT_VERSION}, or pass --sglang {releases.DEFAULT_VERSION}."
_APPLY = "Run `sgl-eagle patch apply`, or let the next `serve` do it."


def _state(source: SglangSource) -> Diagnosis:
    series = select(load_series(), source.version)
    places = tree_places(source, series)
    for tree in places:
        if manifest.find_damage(tree) is None:
            return Diagnosis("patches", f"{len(series)} applied in {tree}")
    if os.path.lexists(places[-1]):
        found = f"{places[-1]} is damaged: {manifest.find_damage(places[-1])}"
        return Diagnosis("patches", found, "warn", _APPLY)
    from sgl_eagle.patching.apply import try_series  # This imports libcst, which is slow.

    if misfits := try_series(source, series).misfits:
        fix = f"`sgl-eagle patch check` lists them. {_PINNED}"
        return Diagnosis("patches", f"edits that do not fit: {len(misfits)}", "fail", fix)
    return Diagnosis("patches", f"all {len(series)} fit. The first `serve` applies them")


def diagnose_patches(spec: str | None) -> Iterator[Diagnosis]:
    try:
        if needs_download(spec):
            yield Diagnosis("SGLang", "not here yet. The first `serve` fetches its wheel with pip")
            yield Diagnosis("patches", "not tried. `sgl-eagle patch apply` fetches and applies now")
            return
        source = find_source(spec)
        found = f"{source.version} ({source.origin})"
        if not releases.is_supported(source.version):
            yield Diagnosis("SGLang", f"{found} is not supported", "fail", _PINNED)
            return
        yield Diagnosis("SGLang", found)
        yield _state(source)
    except UsageError:
        raise
    except SglEagleError as error:
        yield Diagnosis("SGLang", str(error), "fail", _PINNED)
