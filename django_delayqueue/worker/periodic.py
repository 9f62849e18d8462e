"""The thread for periodic work, which must never hold up a claim or a renewal."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue

from .connections import ThreadConnections
from .deadlines import Deadlines
from .log import ErrorBackoff

PeriodicTask = Callable[[], float]
"""Does a little work, and returns the seconds until it wants to run again: 0 if there is more."""

# A stopping worker waits this many seconds for the task that is under way.
CLOSE_TIMEOUT = 3.0
# After a chunk in which nothing had to be done, the next is in no hurry.
IDLE_STEP_PAUSE = 0.05


def in_steps(start: Callable[[], Iterator[int]], every: float) -> PeriodicTask:
    """Make a task that takes one chunk of a long job at each run, and restarts it `every` seconds.

    A large backlog then keeps no other task waiting. The job yields how much each chunk did.
    """
    steps: Iterator[int] | None = None

    def step() -> float:
        nonlocal steps
        current, steps = steps or start(), None
        if (count := next(current, None)) is None:
            return every
        steps = current
        return 0 if count else IDLE_STEP_PAUSE

    return step


class PeriodicRunner:
    """Runs each task when it asks to be run, one at a time. One that fails backs off alone."""

    def __init__(
        self, tasks: Mapping[str, PeriodicTask], last: Callable[[], None], deadlines: Deadlines
    ) -> None:
        """Tasks are named by what they do, for the log. `last` runs as the thread ends."""
        self._tasks = tasks
        self._last = last
        self._deadlines = deadlines
        self._due = dict.fromkeys(tasks, 0.0)
        self._backoffs = {name: ErrorBackoff(name) for name in tasks}
        self._is_closing = False
        self._asked = SimpleQueue[str | None]()
        """The tasks to run ahead of their time. None only wakes the thread."""
        self._finishes = False
        self._thread = threading.Thread(target=self._run, name="delayqueue-periodic", daemon=True)

    def start(self) -> None:
        """Run each task once on the calling thread, and then start the runner's own."""
        for name in self._tasks:
            self._do(name)
        self._thread.start()

    def hurry(self, name: str) -> None:
        """Have a task run next, whenever it is due."""
        self._asked.put(name)

    def close(self, *, finish: Callable[[], bool]) -> None:
        """End the thread. For as long as `finish` says so, it first does the tasks that are due."""
        self._finishes = finish()
        self._is_closing = True
        self._asked.put(None)
        while self._thread.is_alive() and finish():
            self._thread.join(0.1)
        if self._thread.is_alive():
            self._thread.join(CLOSE_TIMEOUT)

    def _run(self) -> None:
        connections = ThreadConnections(self._deadlines)
        while True:
            name = min(self._due, key=self._due.__getitem__)
            with suppress(Empty):
                name = self._asked.get(timeout=max(self._due[name] - time.monotonic(), 0)) or name
            with connections.in_use:
                connections.after_queries()  # a connection may have gone stale during the wait
                if self._is_closing:
                    break
                self._do(name)
                connections.after_queries()
        for name in self._tasks if self._finishes else ():
            while self._due[name] <= time.monotonic() and self._do(name) == 0:
                pass
        self._last()
        connections.close()

    def _do(self, name: str) -> float:
        try:
            pause = self._tasks[name]()
            self._backoffs[name].ended()
        except Exception as error:
            pause = self._backoffs[name].failed(error)
        self._due[name] = time.monotonic() + pause
        return pause
