"""Every use of a private name of Django or asgiref. tests/test_compat.py checks each."""

import traceback
from collections.abc import Callable
from typing import Any

from asgiref.sync import SyncToAsync
from django.db import transaction


def blocks_from_testcase(connection: Any) -> list[bool]:
    """For each open `atomic()`, outermost first, whether a TestCase opened it."""
    return [block._from_testcase for block in connection.atomic_blocks]


def testcase_atomic(using: str) -> transaction.Atomic:
    """An `atomic()` that passes for a TestCase's, so that `durable=True` is allowed inside it."""
    block = transaction.atomic(using)
    block._from_testcase = True  # type: ignore[attr-defined]
    return block


def commit_callbacks(connection: Any) -> list[Callable[[], object]]:
    """The `on_commit` callbacks that have neither run nor been rolled back, oldest first."""
    return [callback for _, callback, _ in connection.run_on_commit]


def pop_commit_callback(connection: Any, index: int) -> tuple[Callable[[], object], bool]:
    """Remove one of `commit_callbacks`, and return it with its `robust` flag."""
    _, callback, robust = connection.run_on_commit.pop(index)
    return callback, robust


def was_awaiting_sync_call(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, interrupted a `sync_to_async` call."""
    while error is not None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(frame.f_code is SyncToAsync.__call__.__code__ for frame in frames):
            return True
        error = error.__context__
    return False
