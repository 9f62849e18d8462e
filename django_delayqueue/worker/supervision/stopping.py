"""SIGTERM, SIGINT, and leaving a process that has threads which will not end."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol

from ..options import Exit
from . import subprocesses

# After a second signal, running work gets this long to be given back.
HURRY = 2.0

_replaced: dict[signal.Signals, Any] = {}


class Stoppable(Protocol):
    def stop(self) -> None: ...

    def stop_now(self) -> None: ...


@contextmanager
def on_signals(react: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    names = (signal.SIGTERM, signal.SIGINT)
    _replaced.update({name: signal.signal(name, lambda *_: react()) for name in names})
    try:
        yield
    finally:
        _restore()


def _restore() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


if hasattr(os, "register_at_fork"):  # or a process that a handler forks would ignore SIGTERM
    os.register_at_fork(after_in_child=_restore)


def gently_then_at_once(target: Stoppable) -> Callable[[], None]:
    calls = 0

    def react() -> None:
        nonlocal calls
        calls += 1
        if calls == 1:
            target.stop()
        elif calls == 2:
            hurry(target)

    return react


def hurry(target: Stoppable) -> None:
    target.stop_now()
    timer = threading.Timer(HURRY, _exit, [Exit.UNFINISHED])
    timer.daemon = True
    timer.start()


def leave(exit: Exit) -> NoReturn:
    """Exit without waiting for threads, such as the one in which asgiref runs a hung query."""
    _flush()
    _exit(exit)


def start_over() -> NoReturn:
    """Become a fresh run of the same command, under the same process id."""
    _flush()
    subprocesses.kill_before_exit()
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _exit(exit: Exit) -> NoReturn:
    subprocesses.kill_before_exit()
    os._exit(exit)


def _flush() -> None:
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
