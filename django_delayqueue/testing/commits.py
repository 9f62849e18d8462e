"""Running handlers in a TestCase's transaction, which never commits and which an error breaks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from django.db import Error, connections, transaction

from .. import _compat


@contextmanager
def running_callbacks() -> Iterator[None]:
    """Run the block's `on_commit` callbacks when it ends, as a commit would have."""
    earlier = {each: len(_compat.commit_callbacks(each)) for each in _in_test_transaction()}
    yield
    for connection, count in earlier.items():
        while len(_compat.commit_callbacks(connection)) > count:
            callback, robust = _compat.pop_commit_callback(connection, count)
            with suppress(Exception) if robust else nullcontext():
                callback()


def _in_test_transaction() -> list[Any]:
    """The connections whose innermost `atomic()` is a TestCase's."""
    opened = connections.all(initialized_only=True)
    return [each for each in opened if _compat.blocks_from_testcase(each)[-1:] == [True]]


def savepoints() -> ExitStack:
    """A block after which the test's transaction is usable, even if a query in it has failed."""
    stack = ExitStack()
    for connection in _in_test_transaction():
        block = _compat.testcase_atomic(connection.alias)  # so that waits are allowed in it
        block.__enter__()
        stack.callback(_leave, block)
    return stack


def _leave(block: transaction.Atomic) -> None:
    # A worker keeps what a failing handler has written, and so does this. Django rolls back to the
    # savepoint only if the transaction is broken.
    with suppress(Error):
        block.__exit__(None, None, None)
