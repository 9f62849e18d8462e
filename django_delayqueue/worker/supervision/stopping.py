"""Answering SIGTERM and SIGINT, and leaving a process that has threads which will not end."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from ..log import logger
from ..options import ExitStatus
from . import subprocesses

if TYPE_CHECKING:
    from ..process import Worker

# After a second signal, running work gets this long to be given back.
HURRY = 2.0
# At an ordinary exit, threads that handlers have left running get this long to end.
STRAY_THREADS = 5.0
SIGNALS = (signal.SIGTERM, signal.SIGINT)

_replaced: dict[signal.Signals, Any] = {}
"""The handlers that `on_signals` has to put back."""


class Stoppable(Protocol):
    """A worker or a supervisor."""

    def stop(self) -> None: ...

    def stop_now(self) -> None: ...


@contextmanager
def on_signals(react: Callable[[], None]) -> Iterator[None]:
    """Call `react` on SIGTERM and SIGINT during the block. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _replaced.update({name: signal.signal(name, lambda *_: react()) for name in SIGNALS})
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)  # see `start_over`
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
    """Return a reaction that stops `target` at the first signal, and hurries it at the second."""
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
    """Stop without waiting for handlers, and exit after `HURRY` whatever happens."""
    target.stop_now()
    _later(HURRY, lambda: _exit(ExitStatus.UNFINISHED))


def leave(worker: "Worker", exit: ExitStatus) -> NoReturn:
    """End a worker's process, whatever threads are still running in it."""
    if worker.left_threads_behind:
        subprocesses.kill_before_exit(_let_go(worker))
        os._exit(exit)
    exit_despite_threads(exit)


def exit_despite_threads(exit: ExitStatus) -> NoReturn:
    """Exit in the ordinary way, but do not wait long for threads that handlers have left."""
    _later(STRAY_THREADS, lambda: _leave_stray_threads(exit))
    sys.exit(exit)


def start_over(worker: "Worker", spare: Container[int], env: Mapping[str, str]) -> NoReturn:
    """Become a fresh run of the same command under the same process id, which ends all threads."""
    # Signals are kept pending on this thread, until the new program listens for them.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    for name in SIGNALS:
        signal.signal(name, lambda number, _: signal.raise_signal(number))
    subprocesses.kill_before_exit(_let_go(worker, spare))
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | dict(env))


def _let_go(worker: "Worker", spare: Container[int] = ()) -> set[int]:
    """Do all that takes time, and then let the stuck handlers' leases end. Return what to kill."""
    _flush()
    frozen = subprocesses.freeze(spare) if worker.left_threads_behind else set()
    worker.let_go()
    return frozen


def _leave_stray_threads(exit: ExitStatus) -> None:
    others = set(threading.enumerate()) - {threading.main_thread()}
    if stray := sorted(each.name for each in others if not each.daemon):
        logger.warning("Exiting without waiting for the threads %s.", stray)
        _flush()
        os._exit(exit)


def _later(seconds: float, function: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, function)
    timer.daemon = True
    timer.start()


def _exit(exit: ExitStatus) -> NoReturn:
    subprocesses.kill_before_exit(subprocesses.freeze())
    os._exit(exit)


def _flush() -> None:
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
