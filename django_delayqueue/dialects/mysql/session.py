import threading
from functools import cache
from typing import Any

from .. import base
from ..base import Activity

_OF_ONE_SESSION = """SELECT CONNECTION_ID(), MAX(command <> 'Sleep'), MAX(time)
    FROM information_schema.processlist WHERE id = %s"""
_HAS_OTHER_PRIMARIES = """SHOW VARIABLES WHERE (variable_name, value) IN
    (('wsrep_on', 'ON'), ('group_replication_single_primary_mode', 'OFF'))"""


class _LockingCursor:
    """These drivers are not safe for threads, so each statement takes its connection's lock."""

    connection: Any

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        with self.connection.delayqueue_lock:
            return super().execute(*args, **kwargs)  # type: ignore[misc]

    def executemany(self, *args: Any, **kwargs: Any) -> Any:
        with self.connection.delayqueue_lock:
            return super().executemany(*args, **kwargs)  # type: ignore[misc]

    def callproc(self, *args: Any, **kwargs: Any) -> Any:
        with self.connection.delayqueue_lock:
            return super().callproc(*args, **kwargs)  # type: ignore[misc]


@cache
def _locking(cursor_class: type) -> type:
    return type(cursor_class.__name__, (_LockingCursor, cursor_class), {})


class Session(base.Session):
    def _activity(self, other: Any, waited: float) -> Activity:
        with other.cursor() as cursor:
            cursor.execute(_OF_ONE_SESSION, [self.driver.thread_id()])
            own_id, is_busy, seconds = cursor.fetchone()
            if is_busy:
                return Activity.BUSY
            # A proxy makes up the ids that it reports, and a cluster has sessions on other nodes.
            if own_id != other.thread_id() or cursor.execute(_HAS_OTHER_PRIMARIES):
                return Activity.UNKNOWN
        return Activity.IDLE if seconds is None or seconds >= waited // 2 else Activity.UNKNOWN

    def _fileno(self) -> int:
        return int((getattr(self.driver, "_sock", None) or self.driver).fileno())  # or PyMySQL's

    def allow_pings(self) -> None:
        if not hasattr(self.driver, "delayqueue_lock"):
            self.driver.delayqueue_lock = threading.RLock()
            self.driver.cursorclass = _locking(self.driver.cursorclass)

    def _ping(self) -> None:
        if self.driver.delayqueue_lock.acquire(blocking=False):
            try:
                with self.driver.cursor() as cursor:
                    cursor.execute("DO 0")
            finally:
                self.driver.delayqueue_lock.release()
