"""Finding processes by their descent, in Linux's /proc. Elsewhere none are found."""

import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

# A process that we may not signal could go on forking for ever.
MOST_SEARCHES = 20


def is_readable() -> bool:
    try:
        # A /proc that was mounted for another PID namespace has other processes under our ids.
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def parents() -> dict[int, int]:
    """The parent of each process in our session. One that has left it means to outlive us."""
    if not is_readable():
        return {}
    found, ours = {}, os.getsid(0)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        # The fields follow the program's name, which is in brackets and may hold anything.
        if fields := _read(pid, "stat").rpartition(b")")[2].split():
            _state, parent, _group, session = fields[:4]
            if int(session) == ours:
                found[pid] = int(parent)
    return found


def started_with(pid: int, variable: str, value: str) -> bool:
    return f"{variable}={value}".encode() in _read(pid, "environ").split(b"\0")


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
        _send(signal.SIGSTOP, family - frozen)
        frozen |= family
    return frozen


def kill(pids: set[int]) -> None:
    if pids:  # Windows has no SIGKILL
        _send(signal.SIGKILL, pids)


def _send(number: signal.Signals, pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:  # it has gone, or is another user's
        return b""
