"""A loopback proxy in front of a test's own database server, whose connections can go silent."""

import selectors
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy:
    """Use `url` in place of `target`."""

    def __init__(self, target):
        parts = urlsplit(target)
        default_port = 3306 if parts.scheme == "mysql" else 5432
        self._target = (parts.hostname or "127.0.0.1", parts.port or default_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        login = "".join(parts.netloc.rpartition("@")[:2])
        port = self._listener.getsockname()[1]
        self.url = parts._replace(netloc=f"{login}127.0.0.1:{port}").geturl()
        self.accepts = True
        """If not, a new connection is silent from the start."""
        self.has_swallowed = False
        """Whether something was sent on a silent connection, so that a client is now waiting."""
        self._lines = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        for each in [self._listener, *[end for ends, _ in self._lines for end in ends]]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def silence(self):
        """Pass nothing more on the connections made so far, not even that one end has closed."""
        for _, silent in self._lines:
            silent.set()

    def _accept(self):
        with suppress(OSError):  # the listener has been closed
            while True:
                ends, silent = [self._listener.accept()[0]], threading.Event()
                self._lines.append((ends, silent))
                if self.accepts:
                    threading.Thread(target=self._pass_on, args=[ends, silent], daemon=True).start()

    def _pass_on(self, ends, silent):
        with suppress(OSError, ValueError), selectors.DefaultSelector() as selector:
            ends.append(socket.create_connection(self._target))
            for end, other in (ends, reversed(ends)):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(end, selectors.EVENT_READ, other)
            while (ready := selector.select()[0][0]) and not silent.is_set():
                if not (data := ready.fileobj.recv(2**16)):
                    break
                ready.data.sendall(data)
        if silent.is_set():
            self.has_swallowed = True
        else:
            for end in ends:
                end.close()
