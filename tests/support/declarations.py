"""A pytest plugin: the queues that a test declares end with it."""

import pytest

from django_delayqueue.core import registry


@pytest.fixture(autouse=True)
def _own_declarations(monkeypatch):
    for name in ("declared", "kinds"):
        monkeypatch.setattr(registry, name, dict(getattr(registry, name)))
    monkeypatch.setattr(registry, "subscribers", {})
