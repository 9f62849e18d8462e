import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

from .. import base
from ..base import Activity

_OF_ONE_SESSION = """SELECT CONNECTION_ID(), MAX(command <> 'Sleep'), MAX(time)
    FROM information_schema.processlist WHERE id = %s"""
_HAS_OTHER_PRIMARIES = """SHOW VARIABLES WHERE (variable_name, value) IN
    (('wsrep_on', 'ON'), ('group_replication_single_primary_mode', 'OFF'))"""


@cache
def _locking(cursor_class: type) -> type:
    """These drivers are not safe for threads, so a cursor takes its connection's lock."""

    def locked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(cursor: Any, *args: Any, **kwargs: Any) -> Any:
            with getattr(
                cursor.connection, "delayqueue_lock", nullcontext()
            ):  # unless it is closed
                return method(cursor, *args, **kwargs)

        return call

    names = ("execute", "executemany", "callproc", "mogrify", "nextset", "close")
    methods = {name: locked(getattr(cursor_class, name)) for name in names}
    return type(cursor_class.__name__, (cursor_class,), methods)


class Session(base.Session):
    def _identify(self) -> tuple[int, int]:
        has_fileno = getattr(self.driver, "_sock", self.driver)  # PyMySQL shows only its socket
        return has_fileno.fileno(), self.driver.thread_id()

    def _activity(self, other: Any, waited: float) -> Activity:
        with other.cursor() as cursor:
            cursor.execute(_OF_ONE_SESSION, [self._id])
            own_id, is_busy, seconds = cursor.fetchone()
            if is_busy:
                return Activity.BUSY
            # A proxy makes up the ids that it reports, and a cluster has sessions on other nodes.
            if own_id != other.thread_id() or cursor.execute(_HAS_OTHER_PRIMARIES):
                return Activity.UNKNOWN
        return Activity.IDLE if seconds is None or seconds >= waited // 2 else Activity.UNKNOWN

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
