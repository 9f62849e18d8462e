"""Every use of a private name of Django or asgiref. tests/test_compat.py checks each."""

import traceback
from typing import Any

from asgiref.sync import SyncToAsync


def is_test_block(block: Any) -> bool:
    """Whether an `atomic()` is the one that a TestCase wraps around a test."""
    return bool(block._from_testcase)


def was_awaiting_sync_call(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, interrupted a `sync_to_async` call."""
    while error is not None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(frame.f_code is SyncToAsync.__call__.__code__ for frame in frames):
            return True
        error = error.__context__
    return False
