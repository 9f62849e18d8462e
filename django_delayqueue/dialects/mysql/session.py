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
_UNBUFFERED = {"SSCursor", "CursorUseResultMixIn"}
_OUT_OF_SYNC = 2014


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
        driver = self.driver
        driver.delayqueue_streams = False
        if hasattr(driver, "delayqueue_lock"):
            return
        plain_cursor = driver.cursor

        def cursor(*args: Any, **kwargs: Any) -> Any:
            chosen = next(iter([*args, *kwargs.values()]), None) or driver.cursorclass
            if _UNBUFFERED & {each.__name__ for each in chosen.__mro__}:
                with driver.delayqueue_lock:
                    driver.delayqueue_streams = True
            return plain_cursor(_locking(chosen))

        driver.delayqueue_lock, driver.cursor = threading.RLock(), cursor

    def ping(self) -> bool:
        driver = self.driver
        if not driver.delayqueue_lock.acquire(blocking=False):
            return False
        try:
            # With result sets still unread, mysqlclient refuses a query. PyMySQL would drop them.
            if driver.delayqueue_streams or getattr(
                getattr(driver, "_result", None), "has_next", 0
            ):
                return False
            driver.query("DO 0")
        except self._module.Error as error:
            return _OUT_OF_SYNC not in error.args
        finally:
            driver.delayqueue_lock.release()
        return True
