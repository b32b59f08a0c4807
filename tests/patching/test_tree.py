"""The cache of patched trees, on a stand-in for SGLang."""

import dataclasses
import os
import pickle
import shutil
import subprocess
import sys

import pytest

from sgl_eagle.common.cache import CacheError
from sgl_eagle.patching import Append
from sgl_eagle.patching.manifest import MANIFEST
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import clean, in_use, patched_tree


@pytest.fixture
def site(make_folder):
    return make_folder()


@pytest.fixture
def build(site, tiny_series):
    return lambda series=tiny_series: patched_tree(find_source(str(site)), series)


def python(code, **options):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout.decode()


def test_the_tree_imports_and_its_bytecode_is_no_damage(build, capsys):
    tree = build()
    code = (
        "import sys; sys.dont_write_bytecode = False; sys.pycache_prefix = None\n"
        "import importlib.metadata as m, sglang.srt.engine as e\n"
        "print(e.start(), m.version('sglang'), m.metadata('sglang')['Summary'])"
    )
    output = python(code, env=os.environ | {"PYTHONPATH": str(tree)})
    assert output == "imported\n['load', 'ours'] 1.0.1 tiny\n"
    capsys.readouterr()
    assert build() == tree
    assert capsys.readouterr().err == ""
    assert list(tree.rglob("*.pyc"))


def test_a_cached_start_never_imports_libcst(build, site, tiny_series):
    tree = build()
    code = (
        "import pickle, sys, sgl_eagle.cli.patch as cli\n"
        f"source, series = cli.find_source({str(site)!r}), pickle.load(sys.stdin.buffer)\n"
        "print(cli.tree.patched_tree(source, series), 'libcst' in sys.modules)"
    )
    assert python(code, input=pickle.dumps(tiny_series)) == f"{tree} False\n"


def test_the_key_follows_the_edits(build, tiny_series, patch_of):
    reworded = dataclasses.replace(tiny_series["add_step"], purpose="Other words")
    assert build({"add_step": reworded}) == build()
    assert build(tiny_series | {"more": patch_of(Append(file="srt/other.py", code="a"))}) != build()


def test_the_key_follows_the_content_of_the_source(build, site, make_folder, tiny_series):
    tree = build()
    assert patched_tree(find_source(str(make_folder("copy"))), tiny_series) == tree
    other = site / "sglang" / "srt" / "other.py"
    other.write_text("VALUE = 2\n")
    os.utime(other, (1, 1))
    assert (build() / "sglang" / "srt" / "other.py").read_text() == "VALUE = 2\n"


def test_writing_to_the_tree_never_reaches_the_source(build, site):
    package = site / "sglang"
    (package / "link.py").symlink_to(package / "srt" / "other.py")
    for path in build().rglob("*.py"):
        path.write_text("overwritten")
    assert (package / "srt" / "other.py").read_text() == "VALUE = 1\n"


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("srt/other.py", None, "other.py is missing"),
        ("srt/other.py", "VAL", "other.py was changed"),
        ("srt/other.py", "VALUE = 2\n", "other.py was changed"),
        (MANIFEST, None, "manifest is unreadable"),
        (MANIFEST, '{"sglang/__in', "manifest is unreadable"),
        (MANIFEST, "{}", "manifest is unreadable"),
        (MANIFEST, "[1]", "manifest is unreadable"),
    ],
)
def test_damage_is_named_and_repaired(build, capsys, file, content, reason):
    tree = build()
    path = tree / "sglang" / file
    intact = path.read_text()
    path.unlink() if content is None else path.write_text(content)
    assert build() == tree
    assert reason in capsys.readouterr().err
    assert path.read_text() == intact


def test_a_cache_copied_without_its_dates_is_still_good(build, cache, monkeypatch, capsys):
    tree = build()
    copy = shutil.copytree(cache, cache.with_name("copy"), copy_function=shutil.copy)
    monkeypatch.setenv("SGL_EAGLE_CACHE", str(copy))
    capsys.readouterr()
    assert build() == copy / "trees" / tree.name
    assert capsys.readouterr().err == ""


def test_clean_spares_a_tree_in_use_even_after_its_repair(build):
    tree = build()
    with in_use(tree), in_use(tree):
        assert clean() == ([], [tree])
        (tree / "sglang" / "srt" / "other.py").unlink()
        build()
        assert clean() == ([], [tree])
    assert clean() == ([tree], [])
    with pytest.raises(CacheError, match="cannot hold"), in_use(tree):
        pass


def test_clean_removes_only_what_the_engine_made(build, cache):
    build()
    foreign = {cache / folder / "notes" for folder in ("", "trees", "wheels", "digests", "staging")}
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    clean()
    left = {path for path in cache.rglob("*") if path.is_file()}
    assert left - {cache / "patching.lock"} == foreign
