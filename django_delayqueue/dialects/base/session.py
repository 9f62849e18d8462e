"""The server's side of an open connection, as a thread that does not own it can reach it."""

import socket
from contextlib import closing, suppress
from enum import Enum, auto
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

ASK_TIMEOUT = 3


class Activity(Enum):
    BUSY = auto()
    """It is running a statement, or waiting for a lock."""
    IDLE = auto()
    """It has been waiting for its client, or has ended."""
    UNKNOWN = auto()


class Session:
    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        """Call this in the connection's own thread. A driver may answer no other while it waits."""
        self.connection = connection
        self.driver: Any = connection.connection
        self._socket, self._id = self._identify()
        self._module: Any = connection.Database  # type: ignore[attr-defined]

    def _identify(self) -> tuple[int, int]:
        """The socket's file descriptor, and the server's id of the session."""
        raise NotImplementedError

    def activity(self, waited: float) -> Activity:
        """Ask, on a new connection, what became of a statement sent `waited` seconds ago."""
        # Not through Django, whose pool may be empty or hold only more silent connections.
        params = {**self.connection.get_connection_params(), "connect_timeout": ASK_TIMEOUT}
        try:
            with closing(self._module.connect(**params)) as other:
                return self._activity(other, waited)
        except self._module.Error:
            return Activity.UNKNOWN

    def _activity(self, other: Any, waited: float) -> Activity:
        raise NotImplementedError

    def cut(self) -> None:
        """Shut the socket down, so that the call that is waiting on it raises."""
        with (
            suppress(OSError),
            socket.fromfd(self._socket, socket.AF_INET, socket.SOCK_STREAM) as dup,
        ):
            dup.shutdown(socket.SHUT_RDWR)

    def allow_pings(self) -> None:
        """Call this in the connection's own thread, before another thread uses `ping`."""

    def ping(self) -> None:
        """Restart the server's idle timer for the open transaction, unless it is in use."""
        # An aborted transaction refuses the statement, but that restarts the timer too.
        with suppress(self._module.Error):
            self._ping()

    def _ping(self) -> None:
        raise NotImplementedError
