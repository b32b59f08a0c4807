import pytest
import torch


@pytest.fixture(autouse=True)
def two_threads():
    """The kernels split their work over torch's threads, of which other tests use only one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
