"""`sgl-eagle patch`: inspect the patch series, apply it, or clean up after it."""

import argparse
import difflib
import json
import os
import sys
from collections.abc import Sequence

from sgl_eagle.common.console import say
from sgl_eagle.patching import releases, tree
from sgl_eagle.patching.series import Patch, Series, load_series, select
from sgl_eagle.patching.source import SglangSource, find_source


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="sgl-eagle patch", description="Inspect or apply the patch series."
    )
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, action in ACTIONS.items():
        options = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        options.set_defaults(action=action)
        if name != "clean":
            options.add_argument(
                "--sglang",
                metavar="VERSION|WHEEL|DIR",
                help="the pristine SGLang (default: $SGL_EAGLE_SGLANG, else the installed one, "
                f"else the {releases.DEFAULT_VERSION} wheel)",
            )
        if name != "diff":
            options.add_argument("--json", action="store_true", help="report as JSON")
    args = parser.parse_args(argv)
    try:
        status = args.action(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, `head` say, has gone. Python would flush once more at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status


def _list(args: argparse.Namespace) -> int:
    """show each patch's purpose, versions and upstream status"""
    series, version = load_series(), None
    if args.sglang:
        version = find_source(args.sglang, any_release=True).version
        series = select(series, version)
    rows = [
        {
            "name": name,
            "purpose": patch.purpose,
            "versions": patch.versions,
            "upstream": patch.upstream,
            "files": _files(patch, version),
        }
        for name, patch in series.items()
    ]
    layout = "{name}\n  {purpose}\n  SGLang {versions}; upstream: {upstream}"
    _report(args, rows, [layout.format_map(row) for row in rows])
    return 0


def _check(args: argparse.Namespace) -> int:
    """try the series on any SGLang release and list every anchor that moved"""
    from sgl_eagle.patching.apply import try_series

    source = find_source(args.sglang, any_release=True)
    series = load_series()
    tried = _to_try(series, source)
    misfits = try_series(source, tried).misfits
    failed = {misfit.patch for misfit in misfits}
    status = {name: "skipped" for name in series}
    status |= {name: "failed" if name in failed else "ok" for name in tried}
    report = {
        "version": source.version,
        "origin": source.origin,
        "supported": releases.is_supported(source.version),
        "ok": not misfits,
        "patches": status,
        "misfits": [
            {
                "patch": misfit.patch,
                "file": misfit.edit.file,
                "scope": misfit.edit.scope,
                "anchor": misfit.edit.target,
                "found": misfit.found or 0,
                "expected": misfit.edit.expected,
                "reason": misfit.reason,
            }
            for misfit in misfits
        ],
    }
    lines = [f"{state:8}{name}" for name, state in status.items()] + [str(m) for m in misfits]
    lines.append(f"{len(tried) - len(failed)} of {len(tried)} patches fit {source}")
    _report(args, report, lines)
    return 1 if misfits else 0


def _diff(args: argparse.Namespace) -> int:
    """print what the series changes, as a unified diff"""
    from sgl_eagle.patching.apply import apply_series

    source = find_source(args.sglang, any_release=True)
    for file, patched in sorted(apply_series(source, _to_try(load_series(), source)).items()):
        before, after = (source.read(file) or b"").splitlines(True), patched.splitlines(True)
        names = f"a/sglang/{file}".encode(), f"b/sglang/{file}".encode()
        for line in difflib.diff_bytes(difflib.unified_diff, before, after, *names):
            ending = b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n"
            sys.stdout.buffer.write(line + ending)
    return 0


def _apply(args: argparse.Namespace) -> int:
    """build the patched tree and print its folder, fit for PYTHONPATH"""
    source = find_source(args.sglang)
    folder = str(tree.patched_tree(source))
    _report(args, {"version": source.version, "origin": source.origin, "tree": folder}, [folder])
    return 0


def _clean(args: argparse.Namespace) -> int:
    """delete the cached wheels, and the patched trees that no server is using"""
    removed, kept = ([str(path) for path in paths] for paths in tree.clean())
    lines = [f"removed {path}" for path in removed] + [f"kept {path}: in use" for path in kept]
    _report(args, {"removed": removed, "in_use": kept}, lines or ["nothing to remove"])
    return 0


ACTIONS = {"list": _list, "check": _check, "diff": _diff, "apply": _apply, "clean": _clean}


def _files(patch: Patch, version: str | None) -> list[str]:
    """The files that `patch` edits in `version`, or with no version in any release."""
    if version:
        edits = patch.edits_for(version)
    else:
        edits = list(patch.edits)
        for release in filter(patch.is_for, releases.PINS):
            edits += patch.edits_for(release)
    return sorted({edit.file for edit in edits})


def _to_try(series: Series, source: SglangSource) -> Series:
    if releases.is_supported(source.version):
        return select(series, source.version)
    # Its own patches alone would be few or none, and the check would pass by trying nothing.
    nearest = releases.nearest_supported(source.version)
    say(f"SGLang {source.version} is not supported; trying the patches for {nearest} on it")
    return select(series, source.version, nearest)


def _report(args: argparse.Namespace, data: object, lines: list[str]) -> None:
    for line in [json.dumps(data, indent=2)] if args.json else lines:
        print(line)
