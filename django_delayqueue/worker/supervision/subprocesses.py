"""Ending the processes that handlers started, so that none runs beside its message's retry.

A process group for each worker would be simpler, but would take it out of reach of Ctrl-C, Ctrl-Z
and whatever else signals the command's group. So they are known by their descent, and orphans by a
mark in the environment that they inherited.
"""

import os
import secrets
import sys
from collections.abc import Callable, Container
from contextlib import suppress

from ...execution import process_tree

MARK = "DELAYQUEUE_WORKER_MARK"
# Tells a worker that has started over which of its children were killed on the way.
KILLED = "DELAYQUEUE_KILLED"

# Unset in a worker that is a guest in another program, whose children are not ours to end.
_is_ours: Callable[[int, int], bool] | None = None


def new_mark() -> str:
    return secrets.token_hex(8)


def take_charge(mark: str) -> None:
    """From here on, whatever this process starts is a handler's."""
    global _is_ours
    for killed in os.environ.pop(KILLED, "").split():
        _reap(int(killed))
    os.environ[MARK] = mark
    worker = os.getpid()
    # Such as a log shipper that an entry script started before it became the worker.
    earlier = {pid for pid, parent in process_tree.parents().items() if parent == worker}

    def is_ours(pid: int, parent: int) -> bool:
        return (parent == worker and pid not in earlier) or _has_mark(pid, mark)

    _is_ours = is_ours


def freeze() -> set[int]:
    """For a process that is about to abandon its handlers and exit.

    To kill them now would wake the handlers that wait for them, to carry on with half a result.
    """
    return process_tree.freeze(_is_ours) if _is_ours else set()


def kill_before_exit() -> None:
    """The caller must exit or exec next, with no I/O in between."""
    if frozen := freeze():
        os.environ[KILLED] = " ".join(map(str, frozen))
        # We keep the GIL from here on, so no handler wakes to find its subprocess dead.
        sys.setswitchinterval(60)
        process_tree.kill(frozen)


def kill_marked(mark: str, worker: int | None = None) -> None:
    """For a supervisor: kill what a worker left behind, or a live worker with all it started."""
    process_tree.kill(process_tree.freeze(lambda pid, _: pid == worker or _has_mark(pid, mark)))


def reap_orphans(but: Container[int]) -> None:
    """Do init's duty. The exit status of the children in `but` is left for those who wait on it."""
    with suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in but:
                return
            _reap(ended.si_pid)


def _has_mark(pid: int, mark: str) -> bool:
    return process_tree.started_with(pid, MARK, mark)


def _reap(pid: int) -> None:
    with suppress(ChildProcessError):
        os.waitpid(pid, os.WNOHANG)
