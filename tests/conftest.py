import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import older


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, and our servers would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folders of a tiny target and its drafter."""
    from support import tiny

    return tiny.llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A copy to build in, as building leaves files behind."""
    copy = tmp_path_factory.mktemp("package") / "checkout"
    junk = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(Path(__file__).parents[1], copy, ignore=junk)


@pytest.fixture(scope="session")
def older_sglang(tmp_path_factory, checkout):
    venv = tmp_path_factory.mktemp("older")
    try:
        before, after = older.install(venv, checkout)
        yield SimpleNamespace(command=venv / "bin/sgl-eagle", before=before, after=after)
    finally:
        shutil.rmtree(venv)  # It takes several gigabytes.
