import pytest

from tests.support.proxy import Proxy
from tests.worker.conftest import declare, open_gate

__all__ = ["declare", "open_gate"]

# As docs/databases.md advises. Unlike the other tests, it keeps commits durable.
SQLITE = {
    "OPTIONS": {
        "transaction_mode": "IMMEDIATE",
        "timeout": 20,
        "init_command": "PRAGMA journal_mode = WAL",
    }
}


@pytest.fixture
def advised(database):
    """For `project.write(database=...)`."""
    return SQLITE if database == "sqlite" else {}


@pytest.fixture
def proxy(project):
    """Pass `env={"DATABASE_URL": proxy.url}` to put a process behind it."""
    with Proxy(project.url) as proxy:
        yield proxy
