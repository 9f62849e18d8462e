"""Making up for the transaction of a test case: it never commits, and a bad query spoils it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from django.db import Error, connections, transaction


@contextmanager
def running_callbacks() -> Iterator[None]:
    """Run the block's `on_commit` callbacks when it ends, as a commit would have."""
    earlier = {each: len(each.run_on_commit) for each in _in_test_transaction()}
    yield
    for connection, count in earlier.items():
        while len(connection.run_on_commit) > count:
            _, callback, robust = connection.run_on_commit.pop(count)
            with suppress(Exception) if robust else nullcontext():
                callback()


def _in_test_transaction() -> list[Any]:
    opened: Any = connections.all(initialized_only=True)
    return [each for each in opened if each.atomic_blocks and each.atomic_blocks[-1]._from_testcase]


def savepoints() -> ExitStack:
    """A block after which the test's transaction is usable, even if a query in it has failed."""
    stack = ExitStack()
    for connection in _in_test_transaction():
        block: Any = transaction.atomic(connection.alias)
        block._from_testcase = True  # so that atomic(durable=True) and waits are allowed in it
        block.__enter__()
        stack.callback(_leave, block)
    return stack


def _leave(block: transaction.Atomic) -> None:
    # A worker keeps what a failing handler has written, and so does this. Django rolls back to the
    # savepoint only if the transaction is spoiled.
    with suppress(Error):
        block.__exit__(None, None, None)
