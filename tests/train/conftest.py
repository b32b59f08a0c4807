import pytest


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    from support import training

    return training.target(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="session")
def teacher_states(tmp_path_factory, teacher):
    """A folder of the teacher's hidden states."""
    from support import training

    return training.write_states(tmp_path_factory.mktemp("teacher_states") / "states", teacher)
