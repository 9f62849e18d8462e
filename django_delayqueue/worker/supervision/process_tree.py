"""Finding and killing processes, by their descent or by a mark in their environment.

Run as a script, this is a guard: when its standard input closes, it kills every process with the
mark that it was given. So it imports nothing from the package.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

import psutil

MARK = "DELAYQUEUE_WORKER_MARK"
"""A process inherits this variable, so it can be recognised after its parent has gone."""

# A process that we may not signal could go on forking for ever.
MOST_SEARCHES = 20


@cache
def is_readable() -> bool:
    """Whether processes can be listed. /proc may be missing, or be another PID namespace's."""
    try:
        own = psutil.Process()
        return own.ppid() == os.getppid() and os.path.samefile(own.cwd(), ".")
    except (psutil.Error, OSError):
        return False


def resident_memory(pid: int | None = None) -> int:
    """Return the bytes that a process uses, which is 0 if it has gone."""
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def parents() -> dict[int, int]:
    """Return the parent of each process in our session. One that has left means to outlive us."""
    found = {}
    for pid in psutil.pids() if is_readable() else ():
        with suppress(psutil.Error, OSError):
            if sys.platform == "win32" or os.getsid(pid) == os.getsid(0):
                found[pid] = psutil.Process(pid).ppid()
    return found


def has_mark(pid: int, mark: str) -> bool:
    """Whether a process's mark begins with this one, as a worker's isolated processes' do."""
    try:
        return psutil.Process(pid).environ().get(MARK, "").startswith(mark)
    except (psutil.Error, OSError):  # it has gone, or is another user's
        return False


def freeze(is_root: Callable[[int, int], bool]) -> set[int]:
    """Stop each process for which `is_root(pid, parent)`, with its descendants, and return them.

    A stopped process cannot fork, or exit and leave its children to be lost among init's.
    """
    frozen: set[int] = set()
    for _ in range(MOST_SEARCHES):
        table = parents()
        table.pop(os.getpid(), None)
        family = {pid for pid, parent in table.items() if is_root(pid, parent)}
        while more := {pid for pid, parent in table.items() if parent in family} - family:
            family |= more
        if family <= frozen:
            break
        for pid in family - frozen:
            with suppress(psutil.Error):
                psutil.Process(pid).suspend()
        frozen |= family
    return frozen


def kill(pids: Iterable[int]) -> None:
    # Not through psutil, which reads files first and so would let other threads run in between.
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def kill_marked(mark: str, root: int | None = None) -> None:
    """Kill the processes with this mark, the process `root`, and all that descend from them."""
    kill(freeze(lambda pid, _: pid == root or has_mark(pid, mark)))


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()
    kill_marked(sys.argv[1])
