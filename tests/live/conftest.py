import pytest


@pytest.fixture(scope="module", autouse=True)
def _forked(forked_servers):
    """A server whose start is itself under test asks for `forkserver.COLD`."""
