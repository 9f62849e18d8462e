"""The server's side of an open connection, as a thread that does not own it can reach it."""

import socket
import struct
import sys
from contextlib import AbstractContextManager, closing, suppress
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
    """The server answers, but cannot say, as behind a pooler."""
    UNREACHABLE = auto()
    """It refuses a new connection, or does not answer it. It may only be busy."""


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
        if self._seconds_since_data() < waited / 2:
            return Activity.BUSY  # the answer is coming in, over a slow link
        try:
            with self._connect() as other:
                return self._activity(other, waited)
        except self._module.Error:
            return Activity.UNREACHABLE

    def _connect(self) -> AbstractContextManager[Any]:
        # Not through Django, whose pool may be empty or hold only more silent connections.
        params = {**self.connection.get_connection_params(), "connect_timeout": ASK_TIMEOUT}
        return closing(self._module.connect(**params))

    def _seconds_since_data(self) -> float:
        if sys.platform == "linux":
            with suppress(OSError), self._duplicate() as line:
                info = line.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 56)
                return float(struct.unpack_from("I", info, 52)[0] / 1000)  # tcpi_last_data_recv
        return float("inf")

    def _duplicate(self) -> socket.socket:
        return socket.fromfd(self._socket, socket.AF_INET, socket.SOCK_STREAM)

    def _activity(self, other: Any, waited: float) -> Activity:
        raise NotImplementedError

    def cancel(self) -> None:
        """Stop a statement that the server would go on to commit even if its client had left."""

    def cut(self) -> None:
        """Shut the socket down, so that the call that is waiting on it raises."""
        with suppress(OSError), self._duplicate() as line:
            line.shutdown(socket.SHUT_RDWR)

    def allow_pings(self) -> None:
        """Call this in the connection's own thread, at the start of a transaction."""

    def ping(self) -> bool:
        """Restart the server's idle timer for the open transaction. False if it is in use."""
        raise NotImplementedError
