"""Child processes: starting one, talking to it, and its first steps.

A child is a fresh interpreter, since a fork would inherit locks and connections but not the threads
that hold them. Django may not be set up when this module is imported there.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import connection
from typing import Any, Self

import django
from django.apps import apps
from django.db import connections
from django.utils.module_loading import import_string

from . import process_tree

BRIEF = "DELAYQUEUE_CHILD"
"""The environment variable that tells a child what to run, and so that it is one."""


class Link:
    """One end of a two-way pipe for Python objects. When the other end closes, it yields None."""

    def __init__(self, pipe: "connection.Connection[object, Any]") -> None:
        self._pipe, self.handle = pipe, pipe.fileno()
        if sys.platform != "win32":
            os.set_blocking(self.handle, True)  # gevent makes its sockets otherwise
        self.pass_on(False)

    @classmethod
    def inherit(cls, handle: int) -> Self:
        """Open the end whose handle another program has passed on."""
        return cls(getattr(connection, "PipeConnection", connection.Connection)(handle))

    def pass_on(self, is_wanted: bool = True) -> None:
        """Set whether the next program that this process starts, or becomes, gets it too."""
        getattr(os, "set_handle_inheritable", os.set_inheritable)(self.handle, is_wanted)

    def send(self, message: object) -> None:
        with suppress(OSError):  # the other side has gone, which its reader finds out
            self._pipe.send(message)

    def has_news(self, timeout: float | None = 0) -> bool:
        """Wait up to `timeout` for something to receive, or for the other end to close."""
        try:
            return self._pipe.poll(timeout)
        except OSError:
            return True

    def receive(self) -> Any:
        """Return the next object. Under gevent a wait here stops all threads, so ask `has_news`."""
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        self._pipe.close()


def wait_for_news(links: Sequence[Link], timeout: float) -> None:
    time.sleep(timeout / 10)  # since a link that has closed always has news
    connection.wait([link._pipe for link in links], timeout)


class Child:
    """A process that this one has started, as seen from here."""

    def __init__(
        self, pid: int, links: Sequence[Link], mark: str, poll: Callable[[], int | None]
    ) -> None:
        self.pid, self.links, self.mark = pid, links, mark
        self.poll = poll
        """Returns its exit status once it has ended. A signal's number is negative."""
        self.started_at = time.monotonic()

    @classmethod
    def start(cls, function: Callable[..., None], mark: str, *, links: int = 1) -> Self:
        """Call `function(*links)` in a new process, once Django is set up there."""
        ours, theirs = zip(*[map(Link, connection.Pipe()) for _ in range(links)], strict=True)
        handles = [link.handle for link in theirs]
        brief = {
            "function": f"{function.__module__}.{function.__name__}",
            "handles": handles,
            # A test runner changes these, and its workers must not touch the real databases.
            "databases": {each: str(connections.settings[each]["NAME"]) for each in connections},
        }
        env = os.environ | {BRIEF: json.dumps(brief), process_tree.MARK: mark}
        passed: dict[str, Any] = {"pass_fds": handles}
        if sys.platform == "win32":
            for link in theirs:
                link.pass_on()
            attributes = {"handle_list": handles}
            passed = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList=attributes)}
        process = subprocess.Popen(_command(), stdin=subprocess.DEVNULL, env=env, **passed)
        for link in theirs:
            link.close()
        return cls(process.pid, ours, mark, process.poll)

    @classmethod
    def inherit(cls, pid: int, handle: int, mark: str) -> Self:
        """Take charge of one that this process started before it became a new program."""

        def poll() -> int | None:
            ended, status = os.waitpid(pid, os.WNOHANG)
            return os.waitstatus_to_exitcode(status) if ended else None

        return cls(pid, [Link.inherit(handle)], mark, poll)

    def tell(self, message: object) -> None:
        self.links[0].send(message)

    def kill(self) -> None:
        """Kill it and all that it started. It must not have been seen to end."""
        process_tree.kill_marked(self.mark, self.pid)
        process_tree.kill([self.pid])  # in case no processes can be listed here

    def close(self) -> None:
        for link in self.links:
            link.close()


def ending(status: int) -> str:
    """Put an exit status in words, such as "was killed by SIGSEGV"."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def main() -> None:
    """Be a child: set up Django, and call the function that `Child.start` was given."""
    brief = json.loads(os.environ.pop(BRIEF))
    links = [Link.inherit(handle) for handle in brief["handles"]]
    for alias, name in brief["databases"].items():
        if alias in connections and str(connections.settings[alias]["NAME"]) != name:
            connections[alias].close()
            connections.settings[alias]["NAME"] = name
    if not apps.ready:
        django.setup()
    import_string(brief["function"])(*links)


def _command() -> list[str]:
    if sys.argv[1:2] == ["run_delayqueue_worker"]:
        # The same again, so that whatever manage.py sets up is there in the child too.
        return [sys.executable, *sys.orig_argv[1:]]
    path = json.dumps(list(map(str, sys.path)))
    code = f"import sys; sys.path[:] = {path}; import {__name__} as child; child.main()"
    return [sys.executable, "-c", code]
