"""Other connections, which act between the statements of this one."""

from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count

import pytest
from django.db import connection, transaction

from tests.support.waiting import TIMEOUT

with_row_locks = pytest.mark.only_on("postgresql", "mariadb", "mysql")

PATIENCE = 3


class Session:
    """Another connection. A call that is held up by a lock fails the test with a TimeoutError."""

    def __init__(self):
        self.thread = ThreadPoolExecutor(1)

    def __call__(self, function, *arguments):
        return self.thread.submit(function, *arguments).result(PATIENCE)

    def begin(self):
        self.atomic = transaction.atomic()
        self(self.atomic.__enter__)

    def end(self, commits):
        self(transaction.set_rollback, not commits)
        self(self.atomic.__exit__, None, None, None)


@pytest.fixture
def sessions():
    sessions = [Session() for _ in range(3)]
    yield sessions
    # All at once, since one may be waiting for another's lock.
    closing = [each.thread.submit(lambda: connection.close()) for each in sessions]
    for future, session in zip(closing, sessions, strict=True):
        future.result(TIMEOUT)
        session.thread.shutdown()


class Interruption:
    """Lets another session do something between two of this connection's statements."""

    def __init__(self, step, session):
        self.step, self.session, self.has_happened = step, session, False

    def run(self, function, other):
        """If `function` has too few statements, `other` comes after it. Returns both results."""
        steps, started = count(), []

        def step():
            if next(steps) == self.step:
                self.has_happened = True
                started.append(self.session.thread.submit(other))
                wait(started, PATIENCE / 10)  # it may have to wait for this transaction's locks

        def interrupt(execute, *arguments):
            # SQLite has one writer, and a SELECT keeps its lock until its rows are fetched. So
            # there the other session acts before a statement, and only between transactions.
            if connection.vendor == "sqlite":
                if not connection.connection.in_transaction:
                    step()
                return execute(*arguments)
            result = execute(*arguments)
            step()
            return result

        with connection.execute_wrapper(interrupt):
            own = function()
        return own, started[0].result(PATIENCE) if started else self.session(other)


@pytest.fixture
def at_every_step(sessions):
    def interruptions():
        for step in count():
            yield (interruption := Interruption(step, sessions[0]))
            if not interruption.has_happened:
                assert step > 0, "No statement was seen."
                return

    return interruptions()
