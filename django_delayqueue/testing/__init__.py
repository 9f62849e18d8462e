"""Helpers for a project's own tests. They use the real tables, and need no worker."""

from .assertions import (
    Waiting,
    assert_enqueued,
    assert_not_offered,
    assert_offered,
    enqueued,
    offered,
)
from .draining import adrain, drain

__all__ = [
    "Waiting",
    "adrain",
    "assert_enqueued",
    "assert_not_offered",
    "assert_offered",
    "drain",
    "enqueued",
    "offered",
]
