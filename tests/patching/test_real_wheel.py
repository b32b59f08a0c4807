"""The engine on the real SGLang, which is fetched into the normal cache once."""

import ast
import filecmp
import functools
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from sgl_eagle.patching import InsertAfter, Prepend, ReplaceExpression, SwapImport, releases
from sgl_eagle.patching.apply import apply_series, try_series
from sgl_eagle.patching.errors import PatchError, SourceError
from sgl_eagle.patching.manifest import MANIFEST, find_damage
from sgl_eagle.patching.series import load_series, select
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree
from sgl_eagle.patching.wheel import Wheel
from support import older

FILE = "launch_server.py"
APPLY = """
import pickle, sys
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree
print(patched_tree(find_source(sys.argv[1]), pickle.loads(bytes.fromhex(sys.argv[2]))))
"""


@pytest.fixture(scope="module")
def wheel():
    source = find_source()
    return source if isinstance(source, Wheel) else find_source(releases.DEFAULT_VERSION)


@pytest.fixture(scope="module")
def unpacked(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with zipfile.ZipFile(wheel.path) as archive:
        archive.extractall(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def small_wheel(wheel, tmp_path_factory):
    """The real wheel's top-level modules and scheduler. A whole tree takes seconds to write."""
    path = tmp_path_factory.mktemp("small") / wheel.path.name
    with zipfile.ZipFile(wheel.path) as whole, zipfile.ZipFile(path, "w") as small:
        for name in whole.namelist():
            if name.count("/") == 1 or name.startswith("sglang/srt/managers/scheduler"):
                small.writestr(name, whole.read(name))
    return find_source(str(path))


@pytest.fixture(autouse=True)
def free_the_disk(cache):
    yield
    shutil.rmtree(cache, ignore_errors=True)


@pytest.fixture
def altered(unpacked):
    """The real source with one file rewritten, until the test ends."""
    with ExitStack() as undo:

        def altered(file, rewrite):
            path = unpacked / "sglang" / file
            undo.callback(path.write_bytes, path.read_bytes())
            path.write_text(rewrite(path.read_text()))
            return find_source(str(unpacked))

        yield altered


@pytest.fixture
def series(patch_of):
    run_server = {"file": FILE, "scope": "run_server"}
    return {
        "hook_launch": patch_of(
            InsertAfter(**run_server, anchor="server_args.resolve_once()", code="resolved()"),
            ReplaceExpression(**run_server, anchor="ImportError(...)", code="Ours()"),
        ),
        "swap_utils": patch_of(
            SwapImport(file=FILE, module="sglang.srt.utils.weight_page_cache_prefetch", to="ours"),
            Prepend(file="version.py", code="import ours"),
        ),
    }


@pytest.fixture
def start_apply(series):
    with ExitStack() as stack:

        def start_apply(wheel):
            command = [sys.executable, "-c", APPLY, wheel.path, pickle.dumps(series).hex()]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(process.kill)
            return process

        yield start_apply


def files_of(folder):
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}


@functools.cache
def try_shipped_series(source):
    return try_series(source, select(load_series(), source.version))


def test_the_shipped_series_applies_cleanly(wheel):
    outcome = try_shipped_series(wheel)
    assert [str(misfit) for misfit in outcome.misfits] == []
    assert outcome.files
    assert all(code != wheel.read(file) for file, code in outcome.files.items())


@pytest.mark.parametrize(
    "version", [releases.DEFAULT_VERSION, pytest.param(older.VERSION, marks=pytest.mark.full)]
)
def test_the_patches_use_no_name_that_is_not_there(wheel, tmp_path, version):
    """An anchor can fit where a variable that the edit reads is gone."""
    source = wheel if version == wheel.version else find_source(version)
    outcome = try_shipped_series(source)
    assert [str(misfit) for misfit in outcome.misfits] == []
    for number, (file, code) in enumerate(outcome.files.items()):
        for side, text in (("ours", code), ("theirs", source.read(file))):
            (tmp_path / f"{side}{number}.py").write_bytes(text)
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F821"]
    found = subprocess.check_output([*ruff, "--exit-zero", "--output-format=json", tmp_path])
    names = {(Path(each["filename"]).stem, each["message"]) for each in json.loads(found)}
    assert {(file.replace("ours", "theirs"), name) for file, name in names} <= names


def test_only_the_edited_files_differ_and_the_source_is_untouched(unpacked, series):
    def fingerprint():
        stats = {name: path.stat() for name, path in files_of(unpacked).items()}
        return {name: (s.st_mtime_ns, s.st_ctime_ns, s.st_nlink) for name, s in stats.items()}

    before = fingerprint()
    tree = patched_tree(find_source(str(unpacked)), series)
    assert fingerprint() == before
    ours, theirs = files_of(tree / "sglang"), files_of(unpacked / "sglang")
    assert ours.keys() == theirs.keys() | {MANIFEST}
    changed = {name for name in theirs if not filecmp.cmp(theirs[name], ours[name], shallow=False)}
    assert changed == {FILE, "version.py"}

    for already_patched in (tree, tree / "sglang"):
        with pytest.raises(SourceError, match="already patched by sgl-eagle"):
            find_source(str(already_patched))


def test_a_moved_anchor_is_named_and_leaves_nothing(altered, series, cache):
    source = altered(FILE, lambda text: text.replace("resolve_once()", "resolve()"))
    with pytest.raises(PatchError) as raised:
        patched_tree(source, series)
    assert (
        "hook_launch: launch_server.py, in run_server: "
        "InsertAfter `server_args.resolve_once()`: found 0, expected 1"
    ) in str(raised.value)
    assert [*cache.glob("trees/*"), *cache.glob("staging/*")] == []


def test_a_reformatted_file_gets_the_same_edits(wheel, altered, series):
    source = altered(FILE, lambda text: ast.unparse(ast.parse(text)).replace("    ", "\t"))
    ours, usual = (apply_series(each, series)[FILE] for each in (source, wheel))
    assert b"\tresolved()" in ours
    assert ast.dump(ast.parse(ours.replace(b"\t", b"    "))) == ast.dump(ast.parse(usual))


def test_an_unsupported_version_is_refused_by_name(altered, series, cache):
    source = altered("_version.py", lambda text: text.replace("1.0.1", "1.0.2"))
    with pytest.raises(SourceError, match=r"SGLang 1\.0\.2 .* is not supported.* 1\.0\.1"):
        patched_tree(source, series)
    assert not cache.exists()


def test_a_kill_midway_publishes_nothing_and_is_swept(start_apply, wheel, series, cache):
    process = start_apply(wheel)
    while not any(cache.glob("staging/*/new/sglang/*")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert list(cache.glob("trees/*")) == []
    assert any(cache.glob("staging/*"))

    assert find_damage(patched_tree(wheel, series)) is None
    assert list(cache.glob("staging/*")) == []


def test_two_applies_at_once_build_one_tree(start_apply, small_wheel, cache):
    processes = start_apply(small_wheel), start_apply(small_wheel)
    (first, first_log), (second, second_log) = (each.communicate() for each in processes)
    assert [process.returncode for process in processes] == [0, 0]
    (tree,) = (path for path in cache.glob("trees/*") if path.is_dir())
    assert first == second == f"{tree}\n"
    assert (first_log + second_log).count("patching SGLang") == 1
    assert find_damage(tree) is None


def test_a_damaged_tree_is_rebuilt(small_wheel, series, capsys):
    tree = patched_tree(small_wheel, series)
    scheduler = "srt/managers/scheduler.py"
    os.truncate(tree / "sglang" / scheduler, 1000)
    assert patched_tree(small_wheel, series) == tree
    assert f"damaged (sglang/{scheduler} was changed); rebuilding" in capsys.readouterr().err
    assert (tree / "sglang" / scheduler).read_bytes() == small_wheel.read(scheduler)
