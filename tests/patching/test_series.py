"""The series file and the patch modules that it orders."""

import sys

import pytest

from sgl_eagle.patching import Append, releases
from sgl_eagle.patching.apply import apply_series
from sgl_eagle.patching.errors import SeriesError
from sgl_eagle.patching.series import load_series, select
from sgl_eagle.patching.source import find_source

MODULE = """
from sgl_eagle.patching import Append, Patch
PATCH = Patch(purpose="p", versions="{}", upstream="u", edits=(Append(file="a.py", code="a()"),))
"""
GOOD = MODULE.format("==1.0.1")


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(series, **modules):
        (tmp_path / "demo_patches").mkdir()
        for name, text in {"__init__": "", **modules}.items():
            (tmp_path / "demo_patches" / f"{name}.py").write_text(text)
        (tmp_path / "demo_patches" / "series").write_text(series)
        monkeypatch.syspath_prepend(tmp_path)
        return load_series("demo_patches")

    yield load
    for name in [name for name in sys.modules if name.startswith("demo_patches")]:
        del sys.modules[name]


def test_the_file_gives_the_order_and_the_range_gives_the_choice(load):
    series = load("# First.\nb  # why\n\na\n", a=GOOD, b=MODULE.format(">=0.5,<2"))
    assert list(select(series, "1.0.1")) == ["b", "a"]
    assert list(select(series, "1.0.1+cu130")) == ["b", "a"]
    assert list(select(series, "0.5.23")) == ["b"]


@pytest.mark.parametrize(
    ("version", "added"), [("0.5.23", b"old"), ("1.0rc1", b"new"), ("1.0.1+cu130", b"new")]
)
def test_each_version_gets_one_form_of_an_edit(patch_of, make_folder, version, added):
    forms = Append(file="srt/engine.py", code="new()").before("1", code="old()")
    source = find_source(str(make_folder(version=version)))
    patched = apply_series(source, {"a": patch_of(*forms)})["srt/engine.py"]
    assert patched == source.read("srt/engine.py") + added + b"()\n"


@pytest.mark.parametrize(
    ("version", "file"), [("0.5.23", "schedule_batch"), ("1.0rc1", "req"), ("1.0.1", "req")]
)
def test_an_edit_follows_its_file_to_an_older_release(patch_of, version, file):
    (edit,) = patch_of(Append(file="srt/managers/req.py", code="a()")).edits_for(version)
    assert edit.file == f"srt/managers/{file}.py"


@pytest.mark.parametrize(
    ("version", "nearest"), [("0.5.24", "0.5.23"), ("1.0.0", "1.0.1"), ("2.0rc1", "1.0.1")]
)
def test_a_port_starts_from_the_nearest_release(version, nearest):
    assert releases.nearest_supported(version) == nearest


@pytest.mark.parametrize(
    ("series", "module", "message"),
    [
        ("", GOOD, "a.py is not listed"),
        ("a\nb", GOOD, "b is listed but b.py is missing"),
        ("a\na", GOOD, "a is listed twice"),
        ("a", "", "patch a must define PATCH"),
        ("a", MODULE.format("1.0.1"), "patch a is declared wrongly"),
        ("a", GOOD.replace(",))", "))"), "edits must be a tuple"),
    ],
)
def test_a_faulty_series_is_named(load, series, module, message):
    with pytest.raises(SeriesError, match=message):
        load(series, a=module)
