"""Making up for the transaction of a test case: it never commits, and a bad query spoils it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from asgiref.sync import sync_to_async
from django.db import Error, connections, transaction

from ..handlers import Handler


def guarded(handler: Handler) -> Handler:
    """The same handler, but a query that fails in it leaves the test's transaction usable."""

    def call(messages: Any) -> Any:
        with _savepoints():
            return handler.function(messages)

    async def acall(messages: Any) -> Any:
        savepoints = await sync_to_async(_savepoints)()
        try:
            return await handler.function(messages)
        finally:
            await sync_to_async(savepoints.close)()

    wrapper = acall if handler.is_async else call
    wrapper.__module__, _, wrapper.__qualname__ = str(handler).rpartition(".")
    return replace(handler, function=wrapper)


@contextmanager
def running_callbacks() -> Iterator[None]:
    """Run the block's `on_commit` callbacks when it ends, as a commit would have."""
    earlier = {each: len(each.run_on_commit) for each in _in_test_transaction()}
    yield
    for connection, count in earlier.items():
        while len(connection.run_on_commit) > count:
            _, callback, robust = connection.run_on_commit.pop(count)
            with suppress(Exception) if robust else ExitStack():
                callback()


def _in_test_transaction() -> list[Any]:
    opened: Any = connections.all(initialized_only=True)
    return [each for each in opened if each.atomic_blocks and each.atomic_blocks[-1]._from_testcase]


def _savepoints() -> ExitStack:
    stack = ExitStack()
    for connection in _in_test_transaction():
        block: Any = transaction.atomic(connection.alias)
        block._from_testcase = True  # so that atomic(durable=True) and waits are allowed in it
        block.__enter__()
        stack.callback(_leave, block)
    return stack


def _leave(block: transaction.Atomic) -> None:
    # As if nothing was raised, since a worker keeps what a failing handler has written. Django
    # still rolls back to the savepoint if the transaction is spoiled.
    with suppress(Error):
        block.__exit__(None, None, None)
