from contextlib import suppress
from typing import Any

from .. import base
from ..base import Activity

_ACTIVE, _IN_TRANSACTION, _IN_FAILED_TRANSACTION = 1, 2, 3  # libpq's, the same in both drivers

_OF_ONE_SESSION = """
    SELECT state IS NOT NULL AND wait_event_type IS DISTINCT FROM 'Client',
        wait_event = 'ClientRead' AND state_change < now() - make_interval(secs => %s)
    FROM pg_stat_activity WHERE pid = %s"""
_ANY_LONG_STATEMENT = """
    SELECT 1 FROM pg_stat_activity
    WHERE usename = session_user AND datname = current_database() AND state = 'active'
        AND wait_event_type IS DISTINCT FROM 'Client'
        AND query_start BETWEEN now() - make_interval(secs => %s) AND now() - interval '1 s'"""


def is_behind_pooler(driver: Any) -> bool:
    """A pooler such as PgBouncer makes up the pid that it reports to its clients."""
    with driver.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return bool(cursor.fetchone()[0] != driver.info.backend_pid)


class Session(base.Session):
    def _identify(self) -> tuple[int, int]:
        return self.driver.fileno(), self.driver.info.backend_pid

    def _activity(self, other: Any, waited: float) -> Activity:
        with other.cursor() as cursor:
            cursor.execute("SET LOCAL ROLE NONE")  # a default role cannot see its login's sessions
            if is_behind_pooler(other):
                # There is no telling which session is ours, so any that began as late may be.
                cursor.execute(_ANY_LONG_STATEMENT, [waited + 1])
                return Activity.BUSY if cursor.fetchone() else Activity.UNKNOWN
            cursor.execute(_OF_ONE_SESSION, [waited / 2, self._id])
            is_busy, is_idle = cursor.fetchone() or (False, True)
        return Activity.BUSY if is_busy else Activity.IDLE if is_idle else Activity.UNKNOWN

    def cancel(self) -> None:
        with suppress(self._module.Error), self._connect() as other, other.cursor() as cursor:
            if not is_behind_pooler(other):
                cursor.execute("SET LOCAL ROLE NONE")
                cursor.execute("SELECT pg_cancel_backend(%s)", [self._id])

    def ping(self) -> bool:
        # Both drivers let threads share a connection. A transaction that has failed refuses the
        # statement, but that restarts its timer too.
        status = self.driver.info.transaction_status
        if status in (_IN_TRANSACTION, _IN_FAILED_TRANSACTION):
            with suppress(self._module.Error), self.driver.cursor() as cursor:
                cursor.execute("SELECT 1")
        return bool(status != _ACTIVE)
