import gc
import os
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import older


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, and our servers would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Each worker has one core, on which torch's threads would only wait for each other.
    os.environ["OMP_NUM_THREADS"] = "1"
    # A developer's own settings must not reach the servers.
    for name in ("SGL_EAGLE_API_KEY", "SGL_EAGLE_ADMIN_API_KEY", "SGL_EAGLE_METRICS"):
        os.environ.pop(name, None)


def pytest_collection_modifyitems(items):
    """The long files go first, so that the workers end together."""
    items.sort(key=lambda item: "live" not in item.path.parts[-3:])
    gc.freeze()  # Or every later collection would walk all that the tests have imported.


@pytest.fixture(scope="session")
def fork_server():
    from sgl_eagle.launch.server import tree_environment
    from sgl_eagle.patching.source import find_source
    from sgl_eagle.patching.tree import patched_tree
    from support.forkserver import CPU_ENVIRONMENT, ForkServer
    from support.servers import ENVIRONMENT

    tree = patched_tree(find_source())
    return ForkServer(tree_environment(tree, CPU_ENVIRONMENT) | ENVIRONMENT)


@pytest.fixture(scope="module")
def forked_servers(fork_server):
    """In a module that uses this, CPU servers and our commands are forked, not exec'd."""
    from support.forkserver import ForkingPopen

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ForkingPopen, "preloaded", fork_server)
        patch.setattr(subprocess, "Popen", ForkingPopen)
        yield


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
