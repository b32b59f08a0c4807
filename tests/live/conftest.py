import os

import pytest
from filelock import FileLock

from support import thinker


@pytest.fixture(scope="module", autouse=True)
def _forked(forked_servers):
    """A server whose start is itself under test asks for `forkserver.COLD`."""


@pytest.fixture(scope="session")
def thinking_model(tmp_path_factory):
    """The folders of the thinker and its drafter, which one worker trains for all."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with FileLock(shared / "thinker.lock"):
        if not (shared / "thinker-drafter/config.json").exists():
            thinker.train(shared)
    return shared / "thinker", shared / "thinker-drafter"
