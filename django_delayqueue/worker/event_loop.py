"""Async handlers: one event loop in a thread of its own, and the threads on which they query.

Each handler has to seem to have a database session to itself. While their sessions are clean,
nobody can tell them apart, so all handlers share one thread and its connections. A handler that
leaves something in the session keeps that thread to itself, and the others go on with a new one.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from weakref import WeakSet

from asgiref.sync import SyncToAsync
from django import db
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper

from .connections import ThreadConnections, is_left_in_transaction
from .deadlines import Deadlines
from .jobs import Job
from .log import logger
from .supervision import subprocesses
from .threads import IDLE_SECONDS, Pool


@dataclass(eq=False)
class EventLoop(Pool[Job]):
    """Runs async handlers, and sends their `sync_to_async` calls to `OrmThreads`."""

    shares_a_thread = takes_lanes = True

    most_sessions: int = 4
    """How many connections to each database the handlers may have."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._orm = OrmThreads(self.most_sessions, self.deadlines)
        self._with_schemas: list[str] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, work: Sequence[Job]) -> None:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            subprocesses.track(self._loop)
            self._take_over_threads(self._loop)
            self._with_schemas = _aliases_with_schemas()
            threading.Thread(
                target=_keep_running, args=[self._loop], name="delayqueue-loop", daemon=True
            ).start()
        self.waiting.extend(work)
        self._loop.call_soon_threadsafe(self._start_waiting)

    def cancel(self, work: Job) -> None:
        task = self.running.get(work)
        if self._loop is not None and isinstance(task, asyncio.Task):
            self._loop.call_soon_threadsafe(task.cancel)

    def close(self) -> None:
        if self._loop is not None:
            self._orm.close()
            ending = self._loop.shutdown_default_executor()
            closing = asyncio.run_coroutine_threadsafe(ending, self._loop)
            try:
                closing.result(1)
            except TimeoutError:
                self.is_stuck = True
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _take_over_threads(self, loop: asyncio.AbstractEventLoop) -> None:
        """Send the loop's calls on other threads to ours, which look after their connections.

        It wraps the loop's method, since the class is the project's choice, and may be uvloop's.
        """
        run_in_executor = loop.run_in_executor

        def run(executor: Executor | None, func: Callable[..., object], *args: object) -> object:
            is_for_orm = executor is SyncToAsync.single_thread_executor
            return run_in_executor(self._orm if is_for_orm else executor, func, *args)

        loop.run_in_executor = run  # type: ignore[assignment,method-assign]
        loop.set_default_executor(LooseThreads(self.deadlines))

    def _start_waiting(self) -> None:
        while len(self.running) < self.width:
            try:
                job = self.waiting.popleft()
            except IndexError:
                return
            self.running[job] = self._spawn(self._run(job))

    def _spawn(self, coroutine: Coroutine[object, object, None]) -> asyncio.Task[None]:
        # A context of its own, so that nothing that one handler sets reaches the next.
        task = asyncio.get_running_loop().create_task(coroutine, context=Context())
        self._tasks.add(task)  # the loop itself keeps only weak references
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run(self, job: Job) -> None:
        job.session = session = AsyncSession(self._orm)
        results = None
        try:
            for alias in self._with_schemas:
                _keep_schema_in_context(alias)
            results = await job.arun(time.monotonic())
        except BaseException:
            logger.exception("Unexpected error in the worker. Its messages will be run again.")
        if closing := session.end():
            # So that its locks are gone before the message that is next in line can start.
            with suppress(asyncio.CancelledError):
                await asyncio.wait([asyncio.wrap_future(closing)], timeout=1)
        self._finished(job, results)
        self._start_waiting()


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio lets these out of the loop, as well as passing them to whoever awaits the task.
        with suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()


# The threads on which async handlers query


@dataclass(eq=False, slots=True)
class Borrower:
    """One call of an async handler, with the tasks that it starts."""

    thread: "_Thread | None" = None
    """The thread that it keeps to itself."""
    has_ended: bool = False
    connections: ThreadConnections | None = None
    """Those that it is using, in a call or on the thread that it keeps."""


_borrower: ContextVar[Borrower] = ContextVar("delayqueue_borrower")


class AsyncSession:
    """The `Session` of an async run. Make it in the run's own task."""

    def __init__(self, threads: "OrmThreads") -> None:
        self._threads, self._current = threads, Borrower()
        _borrower.set(self._current)

    @property
    def is_waiting(self) -> bool:
        return self._current.thread is None and self._threads.are_all_kept

    def renew(self) -> None:
        self.end()
        self._current = Borrower()
        _borrower.set(self._current)

    def abandon(self) -> None:
        if connections := self._current.connections:
            connections.abandon()

    def end(self) -> Future[None] | None:
        """End the borrowing. If a thread was kept, return a future for the end of its session."""
        return self._threads.end(self._current)


@dataclass
class _Call:
    """One use of `sync_to_async`."""

    borrower: Borrower
    function: Callable[[], object]
    future: Future[object] = field(default_factory=Future)

    def run(self, connections: "_Connections") -> Callable[[], None]:
        """Call the function, and return what gives the caller its answer.

        The caller must not go on before the session has been judged.
        """
        try:
            connections.before_call(is_kept=self.borrower.thread is not None)
            return partial(self.future.set_result, self.function())
        except BaseException as error:
            return partial(self.future.set_exception, error)


class _Connections(ThreadConnections):
    """A thread's connections, which many async handlers use in turn."""

    def __init__(self, deadlines: Deadlines) -> None:
        super().__init__(deadlines)
        for alias in _aliases_with_schemas():
            _keep_schema_in_context(alias)
        self._cursors: WeakSet[CursorWrapper] = WeakSet()
        for session in self.sessions:
            session.cursors = self._cursors

    def before_call(self, *, is_kept: bool) -> None:
        if not is_kept:  # a new connection would lack what the handler has set up
            self.before_work(time.monotonic())
            self._cursors.clear()
        self.reset_schemas()  # the call brings its own, and nothing cached for another may stay

    def is_in_use(self) -> bool:
        """Whether a call has left a cursor, a transaction or a changed session for the next."""
        return bool(self._cursors) or any(
            is_left_in_transaction(session.connection) or session.is_changed()
            for session in self.sessions
            if session.connection.connection is not None
        )

    def clean(self) -> None:
        self.after_work()
        if self._cursors:  # which the server would keep open
            self.close()

    def reset_schemas(self) -> None:
        if self.has_schemas:
            Context().run(super().reset_schemas)


class _Thread(threading.Thread):
    def __init__(self, work: Callable[["_Thread"], None], lock: threading.Lock) -> None:
        # A daemon, so that a call that hangs cannot keep the process alive.
        super().__init__(target=work, args=[self], name="delayqueue-orm", daemon=True)
        self.called = threading.Condition(lock)
        self.keeper: Borrower | None = None
        self.keepers_calls: deque[_Call] = deque()
        self.released: Future[None] = Future()


class OrmThreads(Executor):
    """Runs async handlers' `sync_to_async` calls, on at most `most` threads.

    Those are the shared one, those that handlers keep, and for a while spare ones.
    """

    def __init__(self, most: int, deadlines: Deadlines) -> None:
        self._most, self._deadlines = most, deadlines
        self._lock = threading.Lock()
        self._threads: set[_Thread] = set()
        self._shared: _Thread | None = None
        self._waiting: deque[_Call] = deque()
        self._closed = False

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = _Call(_borrower.get(Borrower(has_ended=True)), partial(function, *args, **kwargs))
        with self._lock:
            if (thread := call.borrower.thread) is not None:
                thread.keepers_calls.append(call)
                thread.called.notify()
            else:
                self._waiting.append(call)
                self._serve_waiting()
        return call.future

    @property
    def are_all_kept(self) -> bool:
        with self._lock:
            return sum(each.keeper is not None for each in self._threads) >= self._most

    def end(self, ending: Borrower) -> Future[None] | None:
        with self._lock:
            ending.has_ended = True
            if ending.thread is None:
                return None
            ending.thread.called.notify()
            return ending.thread.released

    def close(self) -> None:
        with self._lock:
            self._closed = True
            unkept = [thread for thread in self._threads if thread.keeper is None]
            for thread in unkept:
                thread.called.notify()
        for thread in unkept:
            thread.join(1)

    def _serve_waiting(self) -> None:
        """Find or start a shared thread for the calls that wait. The caller holds the lock."""
        if not self._waiting:
            return
        if self._shared is None:
            self._shared = next((each for each in self._threads if each.keeper is None), None)
        if self._shared is not None:
            self._shared.called.notify()
        elif len(self._threads) < self._most:
            thread = _Thread(self._work, self._lock)
            thread.start()
            self._shared = thread
            self._threads.add(thread)

    def _work(self, thread: _Thread) -> None:
        connections = _Connections(self._deadlines)
        while True:
            try:
                if call := self._next_call(thread):
                    self._run(call, thread, connections)
                elif thread.keeper is not None:
                    self._release(thread, connections)
                elif self._retire(thread, connections):
                    return
            except BaseException:
                logger.exception("Unexpected error in the worker.")
                connections.close()

    def _next_call(self, thread: _Thread) -> _Call | None:
        """Wait for a call. Return None if its keeper has ended, or it is no longer needed."""
        with self._lock:
            while True:
                is_shared = thread is self._shared
                if calls := self._waiting if is_shared else thread.keepers_calls:
                    return calls.popleft()
                if thread.keeper.has_ended if thread.keeper else self._closed:
                    return None
                is_spare = not (is_shared or thread.keeper)
                if not thread.called.wait(IDLE_SECONDS if is_spare else None):
                    return None

    def _run(self, call: _Call, thread: _Thread, connections: _Connections) -> None:
        if not call.future.set_running_or_notify_cancel():
            return
        call.borrower.connections = connections
        answer = call.run(connections)
        try:
            if connections.is_in_use():
                self._keep(thread, call.borrower)
            elif thread.keeper is not None:  # what it was kept for, such as a transaction, is over
                self._release(thread, connections)
            else:
                connections.after_work(keep_pooled=True)
        finally:
            if thread.keeper is None:
                call.borrower.connections = None
            answer()

    def _keep(self, thread: _Thread, keeper: Borrower) -> None:
        """Give a thread to the handler that has left something in its session."""
        with self._lock:
            if thread.keeper is None:
                thread.keeper, keeper.thread, self._shared = keeper, thread, None
                thread.released = Future()
                thread.keepers_calls.extend(c for c in self._waiting if c.borrower is keeper)
                self._waiting = deque(c for c in self._waiting if c.borrower is not keeper)
                self._serve_waiting()

    def _release(self, thread: _Thread, connections: _Connections) -> None:
        """Clean a kept thread's session, so that it can be shared again."""
        connections.clean()
        with self._lock:
            if thread.keeper is not None:
                thread.keeper.thread = None
            thread.keeper = None
            self._waiting.extendleft(reversed(thread.keepers_calls))
            thread.keepers_calls.clear()
            self._serve_waiting()
        thread.released.set_result(None)

    def _retire(self, thread: _Thread, connections: _Connections) -> bool:
        """End a thread that is not needed. Return False if it has turned out to be."""
        connections.close()  # first, so that they count against the limit until they are gone
        with self._lock:
            if thread is self._shared:
                if self._waiting or not self._closed:
                    return False
                self._shared = None
            self._threads.remove(thread)
            return True


class LooseThreads(ThreadPoolExecutor):
    """Runs `asyncio.to_thread` and `thread_sensitive=False`, with a session for each call."""

    def __init__(self, deadlines: Deadlines) -> None:
        super().__init__(thread_name_prefix="asyncio")
        self._deadlines, self._local = deadlines, threading.local()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._run, partial(function, *args, **kwargs))

    def _run(self, function: Callable[[], object]) -> object:
        if not hasattr(self._local, "connections"):
            self._local.connections = _Connections(self._deadlines)
        connections: _Connections = self._local.connections
        connections.before_call(is_kept=False)
        try:
            return function()
        finally:
            connections.after_work()


# django-tenants keeps the active schema on Django's connection object, of which an async handler
# meets two: one on the event loop, and one on the thread that runs its queries.

_SCHEMA_ATTRIBUTES = ("tenant", "schema_name", "include_public_schema")
_schemas: ContextVar[dict[tuple[str, str], object]] = ContextVar("delayqueue_schemas")


def _aliases_with_schemas() -> list[str]:
    return [each.alias for each in db.connections.all() if hasattr(each, "set_schema_to_public")]


def _keep_schema_in_context(alias: str) -> None:
    """Make the schema of this thread's or task's new connection follow the code that chooses it."""
    connection = db.connections[alias]
    connection.__class__ = _with_schema_in_context(type(connection))  # type: ignore[arg-type]


@cache
def _with_schema_in_context(backend: type) -> type:
    def in_context(name: str) -> property:
        def get(connection: BaseDatabaseWrapper) -> object:
            return _schemas.get({}).get((connection.alias, name), vars(connection)[name])

        def put(connection: BaseDatabaseWrapper, value: object) -> None:
            _schemas.set({**_schemas.get({}), (connection.alias, name): value})

        return property(get, put)

    return type(backend.__name__, (backend,), {n: in_context(n) for n in _SCHEMA_ATTRIBUTES})
