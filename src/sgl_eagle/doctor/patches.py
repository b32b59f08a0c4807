"""Which SGLang would be patched, and whether the series fits it. Nothing is fetched or built."""

import os
from collections.abc import Iterator

from sgl_eagle.common.errors import SglEagleError, UsageError
from sgl_eagle.doctor.findings import Finding
from sgl_eagle.patching import manifest, releases
from sgl_eagle.patching.series import load_series, select
from sgl_eagle.patching.source import Source, find_source, needs_download
from sgl_eagle.patching.tree import tree_places

_PINNED = f"Install SGLang {releases.DEFAULT_VERSION}, or pass --sglang {releases.DEFAULT_VERSION}."
_APPLY = "Run `sgl-eagle patch apply`, or let the next `serve` do it."


def _state(source: Source) -> Finding:
    series = select(load_series(), source.version)
    places = tree_places(source, series)
    for tree in places:
        if manifest.find_damage(tree) is None:
            return Finding("patches", f"{len(series)} applied in {tree}")
    if os.path.lexists(places[-1]):
        found = f"{places[-1]} is damaged: {manifest.find_damage(places[-1])}"
        return Finding("patches", found, "warn", _APPLY)
    from sgl_eagle.patching.apply import try_series  # Brings in libcst, which is slow.

    if misfits := try_series(source, series).misfits:
        fix = f"`sgl-eagle patch check` lists them. {_PINNED}"
        return Finding("patches", f"edits that do not fit: {len(misfits)}", "fail", fix)
    return Finding("patches", f"all {len(series)} fit. The first `serve` applies them")


def judge_patches(spec: str | None) -> Iterator[Finding]:
    try:
        if needs_download(spec):
            yield Finding("SGLang", "not here yet. The first `serve` fetches its wheel with pip")
            yield Finding("patches", "not tried. `sgl-eagle patch apply` fetches and applies now")
            return
        source = find_source(spec)
        found = f"{source.version} ({source.origin})"
        if not releases.is_supported(source.version):
            yield Finding("SGLang", f"{found} is not supported", "fail", _PINNED)
            return
        yield Finding("SGLang", found)
        yield _state(source)
    except UsageError:
        raise
    except SglEagleError as error:
        yield Finding("SGLang", str(error), "fail", _PINNED)
