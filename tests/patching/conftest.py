import zipfile
from pathlib import Path

import pytest

from sgl_eagle.patching import InsertAfter, Patch, Prepend, releases
from sgl_eagle.patching.apply import try_series
from sgl_eagle.patching.pristine import SglangSource


class OneFile(SglangSource):
    """A source that holds only `a.py`, in memory."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        super().__init__(Path(), "1.0.1", "test")

    def read(self, file: str) -> bytes | None:
        return self._content if file == "a.py" else None

    def digest(self) -> str:
        raise NotImplementedError

    def files(self):
        raise NotImplementedError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache for each test, and no SGLang chosen by the environment."""
    monkeypatch.setenv("SGL_EAGLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SGL_EAGLE_SGLANG", raising=False)
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def patch_of():
    def patch_of(*edits, versions="==1.0.1"):
        return Patch(purpose="Show the engine", versions=versions, upstream="not sent", edits=edits)

    return patch_of


@pytest.fixture(scope="session")
def attempt(patch_of):
    """Try edits, as the patch `demo`, on the text or bytes of `a.py`."""

    def attempt(content, *edits):
        content = content if isinstance(content, bytes) else content.encode()
        return try_series(OneFile(content), {"demo": patch_of(*edits)})

    return attempt


@pytest.fixture
def tiny_files():
    """A stand-in for SGLang, for the tests that are not about its code."""

    def tiny_files(version="1.0.1"):
        return {
            "sglang/__init__.py": "print('imported')\n",
            "sglang/_version.py": f"__version__ = version = '{version}'\n",
            "sglang/srt/engine.py": "def start():\n    steps = ['load']\n    return steps\n",
            "sglang/srt/other.py": "VALUE = 1\n",
            f"sglang-{version}.dist-info/METADATA": (
                f"Metadata-Version: 2.1\nName: sglang\nVersion: {version}\nSummary: tiny\n"
            ),
        }

    return tiny_files


@pytest.fixture
def tiny_series(patch_of):
    engine = {"file": "srt/engine.py", "scope": "start"}
    return {
        "add_step": patch_of(InsertAfter(**engine, anchor="steps = ...", code="steps += ['ours']")),
        "for_the_past": patch_of(Prepend(**engine, code="raise OSError"), versions="<0.1"),
    }


@pytest.fixture
def make_folder(tmp_path, tiny_files):
    def make_folder(name="site", version="1.0.1"):
        for file, text in tiny_files(version).items():
            path = tmp_path / name / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return tmp_path / name

    return make_folder


@pytest.fixture
def make_wheel(tmp_path, tiny_files):
    def make_wheel(version="1.0.1", tag=None, extra=None):
        tag = tag or releases.runnable_tags()[0]
        info = f"sglang-{version}.dist-info"
        files = {f"{info}/WHEEL": f"Wheel-Version: 1.0\nTag: {tag}\n", f"{info}/RECORD": ""}
        path = tmp_path / "index" / f"sglang-{version}-{tag}.whl"
        path.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in (tiny_files(version) | files | (extra or {})).items():
                archive.writestr(name, text)
        return path

    return make_wheel
