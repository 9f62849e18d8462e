"""Pools: what they all have in common, and the one that runs plain handlers on threads."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from ..lifecycle.exits import Results
from .connections import ThreadConnections
from .deadlines import Deadlines
from .log import logger
from .run import Session

# A thread that has had no work for this many seconds ends, and closes its connections.
IDLE_SECONDS = 5.0
# Work this short gains nothing from more threads, and loses much to passing the GIL around.
QUICK = 0.0002
# So other threads sleep for this long, and then look again in case the one that went on is stuck.
STAND_ASIDE = 0.02


class Work(Protocol):
    """What a pool runs: a job, or a batch of exits to announce."""

    session: Session | None

    def run(self, now: float, /) -> Results | None: ...


W = TypeVar("W", bound=Work)


@dataclass(eq=False)
class Pool(Generic[W]):
    """Runs up to `width` pieces of work at once, in the order that they were submitted."""

    shares_a_thread = False
    """Whether one piece that hangs can make the others hang too."""
    takes_lanes = False
    """Whether any thread may submit. In Celery's pool that can fetch a payload, so only one may."""
    is_stuck = False
    """Whether `close` has left a thread that would keep the process from exiting."""

    width: int
    on_done: Callable[[W, Results | None], None]
    """Gets each piece of work with what it returned."""
    ring: Callable[[], None]
    """Wakes the dispatcher."""
    deadlines: Deadlines

    def __post_init__(self) -> None:
        self.waiting: deque[W] = deque()
        self.running: dict[W, object] = {}
        """With the thread or task that runs each."""
        self.low_water = 0
        """With fewer than this waiting, more is wanted even though nothing is idle."""
        self.awaited = False
        """Whether to ring as soon as more is wanted."""

    @property
    def idle(self) -> int:
        """How many more pieces could start at once. It is negative while some have to wait."""
        return self.width - len(self.running) - len(self.waiting)

    @property
    def is_hungry(self) -> bool:
        """Whether it wants more work."""
        return len(self.waiting) < self.low_water or self.idle > 0

    @property
    def is_empty(self) -> bool:
        return self.idle == self.width

    def submit(self, work: Sequence[W]) -> None:
        raise NotImplementedError

    def submit_next(self, work: W) -> None:
        """Submit the successor of a piece that has ended. Only `on_done` may call this."""
        self.submit([work])

    def take_back(self) -> list[W]:
        """Remove and return what has not started."""
        self.low_water = 0
        taken = []
        try:
            while True:
                taken.append(self.waiting.pop())
        except IndexError:
            return taken

    def cancel(self, work: W) -> None:
        """Stop work that is running, if it is of a sort that can be stopped from outside."""

    def close(self) -> None:
        raise NotImplementedError

    def _finished(self, work: W, result: Results | None) -> None:
        del self.running[work]
        self.on_done(work, result)
        if self.awaited and self.is_hungry:
            self.awaited = False
            self.ring()


class _Thread(threading.Thread):
    connections: ThreadConnections

    def __init__(self, work: Callable[["_Thread"], None]) -> None:
        # A daemon, so that a handler that hangs cannot keep the process alive.
        super().__init__(target=work, args=[self], name="delayqueue-handler", daemon=True)
        self.called = threading.Event()


class ThreadPool(Pool[W]):
    """Starts threads for a backlog, and ends them and their connections when they are idle."""

    takes_lanes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._lock = threading.Lock()
        self._threads: set[_Thread] = set()
        self._resting: list[_Thread] = []
        self._last_taker: _Thread | None = None
        self._closed = False

    def submit(self, work: Sequence[W]) -> None:
        with self._lock:
            self.waiting.extend(work)
            for _ in range(min(len(work), self.width)):
                if self._resting:
                    # The one that rested last, so that a trickle lets the others retire.
                    self._resting.pop().called.set()
                elif len(self._threads) < self.width:
                    thread = _Thread(self._work)
                    self._threads.add(thread)
                    thread.start()

    def submit_next(self, work: W) -> None:
        self.waiting.appendleft(work)  # for the calling thread, so no other has to be woken

    def close(self) -> None:
        with self._lock:
            self._closed = True
            threads = self._threads - set(self.running.copy().values())
        for thread in threads:
            thread.called.set()
        for thread in threads:
            thread.join(1)

    def _work(self, thread: _Thread) -> None:
        thread.connections = ThreadConnections(self.deadlines)
        try:
            while True:
                with thread.connections.in_use:
                    self._run_waiting(thread)
                if not self._rest(thread):
                    return
        finally:
            thread.connections.close()

    def _run_waiting(self, thread: _Thread) -> None:
        waiting, connections = self.waiting, thread.connections
        while True:
            try:
                work = waiting.popleft()
            except IndexError:
                return
            self.running[work] = self._last_taker = thread
            work.session, result = connections, None
            try:
                now = connections.before_work(time.monotonic())
                # In a context of its own, so that nothing that a serializer sets outlasts it.
                try:
                    result = Context().run(work.run, now)
                finally:
                    connections.after_work()
            except BaseException:
                logger.exception("Unexpected error in the worker. Its messages will be run again.")
                now = 0
            self._finished(work, result)
            if self._last_taker is not thread and waiting and time.monotonic() - now < QUICK:
                time.sleep(STAND_ASIDE)

    def _rest(self, thread: _Thread) -> bool:
        """Wait to be called. Return False if it is time for the thread to end."""
        with self._lock:
            if self.waiting:
                return True
            thread.called.clear()
            self._resting.append(thread)
            closed = self._closed
        if not closed:
            thread.called.wait(IDLE_SECONDS)
        with self._lock:
            if thread not in self._resting:
                return True
            self._resting.remove(thread)
            self._threads.remove(thread)
            return False
