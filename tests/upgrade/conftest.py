import pytest

from tests.support.release import unpack_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder that holds the released package, and nothing else."""
    return unpack_release(tmp_path_factory.mktemp("release"))
