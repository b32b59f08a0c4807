"""Finding the pristine SGLang. Downloads come from a folder that stands in for the index."""

import importlib.util
import os
import shutil
import sys
import zipfile
from importlib import machinery

import pytest

from sgl_eagle.common.errors import UsageError
from sgl_eagle.patching import releases
from sgl_eagle.patching.errors import SourceError
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree


@pytest.fixture(autouse=True)
def local_index(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))


@pytest.fixture
def pinned_wheel(make_wheel, monkeypatch):
    wheel = make_wheel()
    monkeypatch.setitem(
        releases.PINS, "1.0.1", {releases.runnable_tags()[0]: releases.sha256(wheel)}
    )
    return wheel


@pytest.mark.parametrize("spec", ["checkout", "checkout/python", "checkout/python/sglang"])
def test_a_folder_is_the_package_its_parent_or_a_checkout(make_folder, tmp_path, spec):
    package = make_folder("checkout/python", version="0.9") / "sglang"
    source = find_source(str(tmp_path / spec))
    assert (source.path, source.version) == (package, "0.9")


def test_the_flag_beats_the_variable_which_beats_the_installation(make_folder, monkeypatch, capsys):
    monkeypatch.syspath_prepend(make_folder("installed", version="1"))
    assert find_source().version == "1"
    assert "imported" not in capsys.readouterr().out
    monkeypatch.setenv("SGL_EAGLE_SGLANG", str(make_folder("variable", version="2")))
    assert find_source().version == "2"
    assert find_source(str(make_folder("flag", version="3"))).version == "3"


def test_our_tree_on_the_path_is_passed_over(make_folder, tiny_series, monkeypatch):
    site = make_folder()
    monkeypatch.syspath_prepend(site)
    tree = patched_tree(find_source(), tiny_series)
    monkeypatch.syspath_prepend(tree)
    assert find_source().path == site / "sglang"
    assert patched_tree(find_source(), tiny_series) == tree


def test_an_editable_install_with_a_finder_of_its_own(make_folder, tmp_path, monkeypatch):
    checkout = make_folder("checkout")
    (checkout / "sglang" / "_version.py").unlink()
    shutil.move(checkout / "sglang-1.0.1.dist-info", tmp_path / "sglang-1.0.1.dist-info")

    class Finder:
        def find_spec(self, name, path, target=None):
            return machinery.PathFinder.find_spec(name, [str(checkout)])

    with monkeypatch.context() as patched:
        patched.setattr(sys, "path", [str(tmp_path)])
        patched.setattr(sys, "meta_path", [Finder(), *sys.meta_path])
        source = find_source()
    assert (source.path, source.version) == (checkout / "sglang", "1.0.1")


def test_the_pinned_wheel_is_fetched_once_and_again_if_damaged(pinned_wheel, capsys):
    cached = find_source("1.0.1").path
    assert "fetching" in capsys.readouterr().err
    assert find_source("1.0.1").path == cached
    assert capsys.readouterr().err == ""
    cached.write_bytes(b"damaged")
    assert find_source("1.0.1").path.read_bytes() == pinned_wheel.read_bytes()


def test_a_download_with_another_hash_is_refused_and_dropped(pinned_wheel, make_wheel, cache):
    pin = releases.sha256(pinned_wheel)
    make_wheel(extra={"sglang/extra.py": ""})
    with pytest.raises(SourceError, match=f"has sha256 .*, expected {pin}"):
        find_source("1.0.1")
    assert list(cache.rglob("*.whl")) == []


def test_a_failed_download_shows_what_pip_said(pinned_wheel):
    pinned_wheel.unlink()
    with pytest.raises(SourceError, match=r"(?s)could not fetch.*No matching distribution"):
        find_source("1.0.1")


def test_an_unpinned_release_is_fetched_only_when_any_will_do(make_wheel):
    make_wheel("0.9")
    with pytest.raises(SourceError, match=r"SGLang 0\.9 .* is not supported"):
        find_source("0.9")
    assert find_source("0.9", any_release=True).origin == "unpinned wheel"


def test_no_pip(pinned_wheel, monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    assert importlib.util.find_spec("pip") is None
    with pytest.raises(SourceError, match=r"needs pip.*ensurepip"):
        find_source("1.0.1")


def test_a_platform_without_a_wheel_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(releases, "runnable_tags", lambda: ["cp311-cp311-macosx_14_0_arm64"])
    with pytest.raises(SourceError, match=r"no wheel for Python 3.*cp312-cp312-manylinux"):
        find_source("1.0.1")


@pytest.mark.parametrize("length", [0, 300, -10])
def test_a_truncated_wheel(make_wheel, length):
    wheel = make_wheel()
    wheel.write_bytes(wheel.read_bytes()[:length])
    with pytest.raises(SourceError, match="not a wheel, or is truncated"):
        find_source(str(wheel))


def test_a_wheel_damaged_inside_leaves_no_tree(make_wheel, tiny_series, cache):
    wheel = make_wheel()
    wheel.write_bytes(wheel.read_bytes().replace(b"VALUE = 1", b"VALUE = 2"))
    with pytest.raises(SourceError, match=r"damaged.*other\.py"):
        patched_tree(find_source(str(wheel)), tiny_series)
    assert list(cache.glob("*/*")) == []


def test_a_wheel_of_something_else(tmp_path):
    with zipfile.ZipFile(tmp_path / "other.whl", "w") as archive:
        archive.writestr("other-1.dist-info/METADATA", "Name: other\nVersion: 1\n")
    with pytest.raises(SourceError, match="not an SGLang wheel"):
        find_source(str(tmp_path / "other.whl"))


def test_a_wheel_with_a_path_outside_itself(make_wheel):
    with pytest.raises(SourceError, match="not a valid wheel"):
        find_source(str(make_wheel(extra={"sglang/../stray.py": ""})))


def test_a_wheel_for_another_interpreter(make_wheel):
    with pytest.raises(SourceError, match="built for cp39-cp39-win_amd64, but this is Python 3"):
        find_source(str(make_wheel(tag="cp39-cp39-win_amd64")))


def test_a_folder_for_another_interpreter(make_folder, tiny_series):
    site = make_folder()
    (site / "sglang" / "_native.cpython-39-x86_64-linux-gnu.so").touch()
    with pytest.raises(SourceError, match="built for another interpreter"):
        patched_tree(find_source(str(site)), tiny_series)


def test_a_wrong_folder(tmp_path):
    with pytest.raises(SourceError, match="holds no SGLang"):
        find_source(str(tmp_path))


def test_a_folder_that_states_no_version(make_folder):
    site = make_folder()
    (site / "sglang" / "_version.py").unlink()
    shutil.rmtree(site / "sglang-1.0.1.dist-info")
    with pytest.raises(SourceError, match="cannot tell which SGLang version"):
        find_source(str(site))


def test_a_path_that_does_not_exist(tmp_path):
    with pytest.raises(UsageError, match=r"missing\.whl"):
        find_source(str(tmp_path / "missing.whl"))
