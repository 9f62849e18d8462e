"""Ending the processes that handlers started, so that none runs beside its message's retry.

A process group for each worker would be simpler, but would take it out of reach of Ctrl-C, Ctrl-Z
and whatever else signals the command's group. So they are known by their descent, and orphans by a
mark in the environment that they inherited.
"""

import asyncio
import os
import secrets
import sys
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from contextvars import ContextVar

from . import process_tree

# Unset in a worker that is a guest in another program, whose children are not ours to end.
_is_ours: Callable[[int, int], bool] | None = None


def new_mark() -> str:
    return secrets.token_hex(8)


def take_charge(mark: str) -> None:
    """Treat whatever this process starts from here on as a handler's."""
    global _is_ours
    os.environ[process_tree.MARK] = mark
    worker = os.getpid()
    # Such as a log shipper that an entry script started before it became the worker.
    earlier = {pid for pid, parent in process_tree.parents().items() if parent == worker}

    def is_ours(pid: int, parent: int) -> bool:
        return (parent == worker and pid not in earlier) or process_tree.has_mark(pid, mark)

    _is_ours = is_ours


def freeze(but: Container[int] = ()) -> set[int]:
    """Stop the handlers' subprocesses, in a process that is about to exit, and return them.

    To kill them now would wake the handlers that wait for them, to carry on with half a result.
    """
    if (is_ours := _is_ours) is None:
        return set()
    return process_tree.freeze(lambda pid, parent: pid not in but and is_ours(pid, parent))


def kill_before_exit(frozen: set[int]) -> None:
    """Kill what `freeze` returned. The caller must exit or exec next, with no I/O in between."""
    # We keep the GIL from here on, so no handler wakes to find its subprocess dead.
    sys.setswitchinterval(60)
    process_tree.kill(frozen)


def reap_orphans(but: Container[int]) -> None:
    """Collect the children that have ended, as init would, except for those in `but`."""
    with suppress(ChildProcessError):
        while hasattr(os, "waitid") and (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ):
            if ended.si_pid in but:
                return
            os.waitpid(ended.si_pid, os.WNOHANG)


# asyncio leaves a subprocess running when the coroutine that awaits it is cancelled.

_Start = Callable[..., Awaitable[tuple[asyncio.SubprocessTransport, object]]]

# The tasks that a handler creates inherit its list.
_started: ContextVar[list[asyncio.SubprocessTransport]] = ContextVar("delayqueue_subprocesses")


def track(loop: asyncio.AbstractEventLoop) -> None:
    """Note the subprocesses that are started on a loop, for `KilledIfCancelled`.

    It wraps the loop's methods, since the class is the project's choice, and may be uvloop's.
    """
    for name in ("subprocess_exec", "subprocess_shell"):
        setattr(loop, name, _noting(getattr(loop, name)))


def _noting(start: _Start) -> _Start:
    async def start_and_note(
        *args: object, **kwargs: object
    ) -> tuple[asyncio.SubprocessTransport, object]:
        transport, protocol = await start(*args, **kwargs)
        started = _started.get([])
        started[:] = [*filter(_is_running, started), transport]
        return transport, protocol

    return start_and_note


def _is_running(transport: asyncio.SubprocessTransport) -> bool:
    return transport.get_returncode() is None


class KilledIfCancelled:
    """A `with` block whose subprocesses, on a tracked loop, do not outlive its cancellation."""

    def __enter__(self) -> None:
        self._started: list[asyncio.SubprocessTransport] = []
        self._token = _started.set(self._started)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _started.reset(self._token)
        # The task is asked, because the handler may have turned CancelledError into another.
        if kind and (task := asyncio.current_task()) and task.cancelling():
            pids = {each.get_pid() for each in self._started if _is_running(each)}
            if pids:
                process_tree.kill(process_tree.freeze(lambda pid, _: pid in pids))
