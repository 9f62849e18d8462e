"""An isolated process: it runs one job at a time, on its main thread.

It stores a result itself if hooks or a workflow need the objects behind it, such as an exception.
Plain successes go back to the worker, which acks them in batches.
"""

import asyncio
import faulthandler
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from asgiref.sync import async_to_sync, sync_to_async
from django.db import connections
from django.utils.autoreload import iter_all_python_module_files

from ... import signals
from ...core import clock
from ...db.store import Store
from ...db.transactions import close_if_broken
from ...exceptions import Cause
from ...lifecycle import announce, finish
from ...lifecycle.exits import NoResult, Released, Results, Succeeded
from ...lifecycle.lease import Lease
from ...models import AbstractDelayedMessage
from ..connections import ThreadConnections
from ..deadlines import Deadlines
from ..exactly_once import KeepAlive, executor_for
from ..executor import Executor
from ..log import ErrorBackoff, logger, show_on_stderr
from ..metrics import ByQueue, Meter
from ..options import ExitStatus, WorkerOptions
from ..results import complete
from ..run import Run
from ..supervision import process_tree, stopping, surroundings
from ..supervision.child import Link
from ..supervision.watchdog import TICK, timeout_of

# What the worker sends


class Order(NamedTuple):
    """A job to run."""

    kind: str
    leases: list[tuple[str | None, str | None, tuple[object, ...], int]]
    """The token, owner, row and attempt of each."""
    clock_correction: int


class Interruption(NamedTuple):
    """What the worker has noted on a lease. It comes by a link of its own, during the job."""

    token: str | None
    id: object
    cause: Cause | None
    is_wanted_back: bool


# What the process answers. The worker needs the first four if it has to record a crash or a kill.


class Began(NamedTuple):
    """The handler is being called, or with no `attempts` has ended."""

    attempts: dict[object, int]
    """By the id of each message."""
    started_at: int | None


class Timed(NamedTuple):
    """The timeout starts now. Before that, or with None, no time counts against it."""

    timeout_ms: int | None


class TimedOut(NamedTuple):
    """The timeout has passed. The notes say where the handler is."""

    notes: list[str]


class Changed(NamedTuple):
    """The message has left its row, by its handler's doing or because it is at-most-once."""

    id: object
    row: AbstractDelayedMessage | None
    merged_rows: Sequence[AbstractDelayedMessage]
    is_finished: bool


class Progressed(NamedTuple):
    """The handler has reported progress, which the worker stores."""

    id: object
    progress: str


class Imported(NamedTuple):
    """The files that have been imported, for --reload. The worker does not import them all."""

    files: frozenset[Path]


Successes = dict[object, tuple[str | None, str | None]]
"""By the id of each message: its result as JSON, or why there is none."""


class Done(NamedTuple):
    """The job has ended."""

    successes: Successes
    """For the worker to store."""
    activity: ByQueue
    """What was stored here, for the live metrics."""
    pauses: list[tuple[str | None, int]]
    """Those that the handler has asked for."""


class _ReportedRun(Run):
    """A run that tells the worker how far the executor has got."""

    task: asyncio.Task[object] | None = None

    def __init__(
        self, leases: list[Lease], send: Callable[[object], None], store: Callable[[Results], None]
    ) -> None:
        super().__init__(leases)
        self._send, self._store = send, store
        self._stored: set[Lease] = set()
        self._changes: dict[Lease, object] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        """Report the start of each call, which the executor marks by setting attributes."""
        vars(self)[name] = value
        if name == "attempting" and value:
            self.report_changes()
            self._send(Began({lease.id: lease.attempt for lease in value}, value[0].started_at))
        elif name == "began" and value == math.inf:  # it waits for its transaction to begin
            self._send(Timed(None))

    def start_timeout(self) -> None:
        super().start_timeout()
        if self.timeout_ms:
            self._send(Timed(self.timeout_ms))

    def unstored(self) -> Results:
        return {lease: end for lease, end in self.results.items() if lease not in self._stored}

    def before_next_call(self) -> None:
        """Store what has ended, which would otherwise be lost if the next call crashed."""
        super().before_next_call()
        unstored = self.unstored().items()
        ended: Results = {lease: end for lease, end in unstored if not isinstance(end, Released)}
        if ended:
            self._store(ended)
            self._stored.update(ended)

    async def abefore_next_call(self) -> None:
        await sync_to_async(self.before_next_call)()  # on the thread that has the connections

    def report_changes(self) -> None:
        """Send the handler's progress, and any change that it has made to its own messages."""
        for lease in self.leases:
            if (change := lease.own_change) is not self._changes.get(lease) and change:
                self._changes[lease] = change
                self._send(Changed(lease.id, change.row, lease.merged_rows, change.is_finished))
            if (progress := lease.unsent_progress) is not None:
                lease.unsent_progress = None
                self._send(Progressed(lease.id, progress))


def serve(work: Link, control: Link) -> None:
    """Be an isolated process. `work` brings jobs, and `control` interruptions."""
    # Ctrl-C and systemd signal the whole group. The worker decides when its handlers stop.
    with stopping.on_signals(lambda: None):
        if (options := work.receive()) is None:
            return
        show_on_stderr(options.verbosity)
        faulthandler.enable(file=2)  # so that the log says where a crash happened
        surroundings.own_process(os.environ[process_tree.MARK])
        with announce.counting():
            Runner(options, work, control).serve()
        surroundings.tell_middleware()
        stopping.exit_despite_threads(ExitStatus.DONE)


class Runner:
    """Runs the worker's jobs, with an executor for each isolated queue."""

    def __init__(self, options: WorkerOptions, work: Link, control: Link) -> None:
        self._work, self._control = work, control
        self._reloads = options.reload
        self._sending = threading.Lock()
        self._run: _ReportedRun | None = None
        self._watching = threading.Lock()
        """So that no news of a run is sent after its end."""
        stores = [
            store for store in surroundings.stores_named(options.queues) if store.spec.isolated
        ]
        self._keepalive = keepalive = KeepAlive()
        self._executors = {
            store.kind: executor_for(store, partial(keepalive.transaction, store))
            for store in stores
            if store.queue.handlers
        }
        self._deadlines = Deadlines(
            {store.using for store in stores},
            min(store.spec.worker_lease_ms for store in stores),
            lambda *_: os._exit(ExitStatus.UNFINISHED),  # the worker records that as a crash
        )
        self._meter = Meter([])
        self._errors = ErrorBackoff("store the end of an isolated handler")

    def serve(self) -> None:
        """Run jobs until the worker closes the link."""
        self._deadlines.start()
        self._keepalive.start([executor.spec for executor in self._executors.values()])
        finish.observers.append(self._meter.count)
        threading.Thread(target=self._watch, name="delayqueue-watchdog", daemon=True).start()
        session = ThreadConnections(self._deadlines)
        self._send(list(self._executors))
        while self._work.has_news(None) and (order := self._work.receive()):
            done = self._take(order, session)
            if self._reloads:
                self._send(Imported(frozenset(iter_all_python_module_files())))
            self._send(done)
        session.close()

    def _send(self, message: object) -> None:
        with self._sending:
            self._work.send(message)

    def _take(self, order: Order, session: ThreadConnections) -> Done:
        """Run one job, and store what cannot be sent back."""
        clock.correction, executor = order.clock_correction, self._executors[order.kind]
        store, leases = executor.store, []
        for token, owner, row, attempt in order.leases:
            leases.append(Lease(store, token, owner, row))
            leases[-1].attempt = attempt

        def store_here(results: Results) -> None:
            self._send(Began({}, None))
            Context().run(self._store, store, results)
            session.after_work()

        self._run = run = _ReportedRun(leases, self._send, store_here)
        run.session = session
        session.before_work(time.monotonic())
        Context().run(_call, executor, run)
        with self._watching:
            self._run = None
        session.after_work()
        successes = _plain_successes(store, results := run.unstored())
        if successes is None:
            store_here(results)
        pauses = [lease.pause for lease in leases if lease.pause]
        return Done(successes or {}, self._meter.take(store.using), pauses)

    def _store(self, store: Store, results: Results) -> None:
        """Store results, trying on through an outage while the worker renews the leases."""
        while True:
            try:
                complete(store, results)
                return self._errors.ended()
            except Exception as error:
                if not store.table.server.is_transient(error):
                    logger.exception("Could not store the end of %r. It will run again.", results)
                    return None
                for connection in connections.all(initialized_only=True):
                    close_if_broken(connection)
                time.sleep(self._errors.failed(error))

    def _watch(self) -> None:
        """Do for the running job what the worker's other threads would.

        C code that holds the GIL stops this thread too, and then the worker kills the process.
        """
        log_at = 0.0
        while True:
            if self._control.has_news(TICK):
                if (interruption := self._control.receive()) is None:
                    return
                self._interrupt(interruption)
            with self._watching:
                if (run := self._run) is not None:
                    run.report_changes()
                    self._check_timeout(run)
            if time.monotonic() >= log_at:
                log_at = time.monotonic() + announce.log_counts()

    def _interrupt(self, news: Interruption) -> None:
        if (run := self._run) is None:
            return
        for lease in run.leases:
            if (lease.token, lease.id) == (news.token, news.id):
                lease.is_wanted_back = news.is_wanted_back
                if lease.own_change is None or news.cause == "stopping":
                    lease.interruption = lease.interruption or news.cause
        causes = {lease.interruption for lease in run.attempting}
        if run.task is not None and causes in ({"cancelled"}, {"stopping"}):
            task, run.task = run.task, None
            with suppress(RuntimeError):  # its loop has just closed
                task.get_loop().call_soon_threadsafe(task.cancel)

    def _check_timeout(self, run: _ReportedRun) -> None:
        timeout_ms = run.timeout_ms
        if timeout_ms is None or run.timed_out or not run.attempting or run.task:
            return
        if time.monotonic() >= run.began + timeout_ms / 1000:
            run.timed_out = error = timeout_of(threading.main_thread(), timeout_ms)
            self._send(TimedOut(getattr(error, "__notes__", [])))


def _call(executor: Executor, run: _ReportedRun) -> Results:
    if not executor.handler.is_async:
        return executor.run(run)

    async def call() -> Results:
        run.task = asyncio.current_task()
        return await executor.arun(run)

    return async_to_sync(call)()  # whose ORM calls come back to this thread and its connections


def _plain_successes(store: Store, results: Results) -> Successes | None:
    """Return what the worker has to store, or None if that takes more than it can be sent."""
    successes: Successes = {}
    for lease, result in results.items():
        if isinstance(result, NoResult):
            continue
        is_watched = signals.message_succeeded.has_listeners(store.queue)
        if not isinstance(result, Succeeded) or lease.own_change or lease.journal or is_watched:
            return None
        successes[lease.id] = (result.result_json, result.why_not_stored)
    return successes
