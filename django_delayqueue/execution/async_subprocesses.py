"""asyncio leaves a subprocess running when the coroutine that awaits it is cancelled."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from . import process_tree

_Start = Callable[..., Awaitable[tuple[asyncio.SubprocessTransport, Any]]]

# The tasks that a handler creates inherit its list.
_started: ContextVar[list[asyncio.SubprocessTransport]] = ContextVar("delayqueue_subprocesses")


def track(loop: asyncio.AbstractEventLoop) -> None:
    """Wraps the loop's methods, since its class is the project's choice, and may be uvloop's."""
    for name in ("subprocess_exec", "subprocess_shell"):
        setattr(loop, name, _noting(getattr(loop, name)))


def _noting(start: _Start) -> _Start:
    async def start_and_note(*args: Any, **kwargs: Any) -> tuple[asyncio.SubprocessTransport, Any]:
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
