"""A child process with its output in a file, which can be ended together with all it started."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.support.waiting import TIMEOUT, wait_until


class Entry(NamedTuple):
    parent: int
    group: int


def live_processes():
    """Every process but the zombies, by id."""
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,pgid=,stat="], text=True)
    rows = (line.split() for line in listing.splitlines())
    return {
        int(pid): Entry(int(parent), int(group))
        for pid, parent, group, state in rows
        if not state.startswith("Z")
    }


def is_alive(pid):
    return pid in live_processes()


def unwind_on_signals():
    """Let `with` blocks end our processes, which are in sessions of their own and get no signal.

    In a background job SIGINT starts out ignored, and the processes would inherit that.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


class Process:
    def __init__(self, command, log_path, **options):
        self.command = [str(part) for part in command]
        self.log_path = Path(log_path)
        with self.log_path.open("wb") as log:
            self._popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )
        self.pid = self._popen.pid

    def __str__(self):
        return f"{' '.join(self.command)} (pid {self.pid}, exit status {self.returncode})"

    @property
    def log(self):
        """Standard output and standard error so far."""
        return self.log_path.read_text(errors="replace")

    @property
    def returncode(self):
        return self._popen.poll()

    @property
    def running(self):
        return self.returncode is None

    def signal(self, number):
        self._popen.send_signal(number)

    def wait(self, timeout=TIMEOUT):
        """Wait for the process to end, and return its exit status."""
        return self._popen.wait(timeout)

    def stop(self, timeout=TIMEOUT):
        """Send SIGTERM, and return the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def wait_for(self, condition, timeout=TIMEOUT, what="a condition", **options):
        """`wait_until`, but failing at once if the process ends first."""

        def met():
            was_running = self.running
            value = condition()
            if not value and not was_running:
                raise ChildProcessError(f"{self} ended before {what}:\n{self.log}")
            return value

        return wait_until(met, timeout, what, **options)

    def wait_for_log(self, text, count=1, timeout=TIMEOUT):
        self.wait_for(lambda: self.log.count(text) >= count, timeout, f"{text!r} in the log")
        return self

    def wait_until_started(self, timeout=TIMEOUT):
        """Wait until a worker says that it is up."""
        return self.wait_for_log("started", timeout=timeout)

    def descendants(self):
        """The ids of the live processes that this one started, orphaned or not."""
        table = live_processes()
        if not self.running and self.pid in table:
            return []  # The id has passed to a stranger, so our group is empty.
        family = {self.pid} | {pid for pid, entry in table.items() if entry.group == self.pid}
        while more := {pid for pid, entry in table.items() if entry.parent in family} - family:
            family |= more
        return sorted(family - {self.pid})

    def kill_all(self):
        """kill -9 the process and its descendants, and wait until they are gone."""
        self.signal(signal.SIGSTOP)  # Or it could replace the children as they die.
        wait_until(self._kill_descendants, what=f"the descendants of {self} to die")
        self.signal(signal.SIGKILL)
        self.wait()

    def _kill_descendants(self):
        pids = self.descendants()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids
