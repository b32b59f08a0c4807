import signal

import pytest


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, and our servers would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folders of a tiny target and its drafter."""
    from support import tiny

    return tiny.llama(tmp_path_factory.mktemp("tiny"))
