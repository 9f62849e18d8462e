import pytest

# As docs/deployment.md advises. Unlike the other tests' settings, it keeps commits durable.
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
