"""Other connections, which act between the statements of this one."""

from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count
from unittest.mock import patch

import pytest
from django.db import connection, connections, transaction

from tests.support.databases import query
from tests.support.selection import database_url
from tests.support.waiting import TIMEOUT, wait_until

with_row_locks = pytest.mark.only_on("postgresql", "mariadb", "mysql")

PATIENCE = 3
OWN_ID = {"postgresql": "SELECT pg_backend_pid()", "mysql": "SELECT CONNECTION_ID()"}
WAITING_FOR_A_LOCK = {
    "postgresql": "SELECT 1 WHERE cardinality(pg_blocking_pids({})) > 0",
    "mysql": """SELECT 1 FROM information_schema.innodb_trx
        WHERE trx_mysql_thread_id = {} AND trx_state = 'LOCK WAIT'""",
}
# InnoDB renews its list of transactions only once nobody has read it for a tenth of a second.
PAUSE_BEFORE_ASKING = {"postgresql": 0.01, "mysql": 0.12}


class Session:
    """Another connection. A call that is held up by a lock fails the test with a TimeoutError."""

    def __init__(self):
        self.thread = ThreadPoolExecutor(1)

    def __call__(self, function, *arguments):
        return self.thread.submit(function, *arguments).result(PATIENCE)

    def start(self, function):
        """Start a call, and return its future once it has ended or is waiting for a lock."""
        vendor = connection.vendor
        if vendor == "sqlite":
            wait([call := self.thread.submit(function)], TIMEOUT)
            return call
        is_waiting = WAITING_FOR_A_LOCK[vendor].format(self(_own_id))
        call = self.thread.submit(function)

        def has_got_as_far_as_it_can():
            wait([call], PAUSE_BEFORE_ASKING[vendor])
            return call.done() or query(database_url(), is_waiting)

        wait_until(has_got_as_far_as_it_can)
        return call

    def begin(self):
        self.atomic = transaction.atomic()
        self(self.atomic.__enter__)

    def end(self, commits):
        self(transaction.set_rollback, not commits)
        self(self.atomic.__exit__, None, None, None)


def _own_id():
    with connection.cursor() as cursor:
        cursor.execute(OWN_ID[connection.vendor])
        return cursor.fetchone()[0]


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
    """Lets another session act after any one statement or commit of this connection."""

    def __init__(self, step, session):
        self.step, self.session, self.has_happened = step, session, False

    def run(self, function, other):
        """If `function` has too few statements, `other` comes after it. Returns both results."""
        steps, started = count(), []

        def step():
            if next(steps) == self.step:
                self.has_happened = True
                started.append(self.session.start(other))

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

        def commit_and_interrupt(commit=connection.commit):
            """Its locks are gone now, and what it does after the commit is still to come."""
            commit()
            if connection.vendor != "sqlite":
                step()

        with (
            connection.execute_wrapper(interrupt),
            patch.object(connections["default"], "commit", commit_and_interrupt),
        ):
            own = function()
        return own, started[0].result(TIMEOUT) if started else self.session(other)


@pytest.fixture
def at_every_step(sessions):
    def interruptions():
        for step in count():
            yield (interruption := Interruption(step, sessions[0]))
            if not interruption.has_happened:
                assert step > 0, "No statement was seen."
                return

    return interruptions()
