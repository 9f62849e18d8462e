"""Our worker's threads inside Celery's worker. They claim, renew and ack as they do anywhere.

Only the pool differs: it hands each job to Celery, and later hears what became of it.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, cast

from celery.exceptions import WorkerLostError
from celery.worker import WorkController, state
from celery.worker.request import Request
from django.db import Error

from ..core import clock, conf
from ..core.registry import Handler
from ..core.utils import grouped
from ..db.store import Store
from ..exceptions import InvalidPayload
from ..lifecycle import exits, holds, limits
from ..lifecycle.exits import AttemptResult, Exit, Results
from ..lifecycle.lease import Lease
from ..worker.jobs import WATCH_EVERY, Job
from ..worker.log import logger
from ..worker.options import WorkerOptions
from ..worker.process import LAST_ACKS, Worker
from ..worker.threads import Pool
from . import revocations
from .broker import Broker, Raw, task_id_of
from .courier import CHANGES, Chore
from .hooks import celery_worker
from .starts import Starts

RESTART_PAUSE = 2.0


class Delivery:
    """A claimed message in Celery's hands. Its row stays until `end`, however early it is acked."""

    is_followed = False
    """Whether a `Request` will report its outcome. If not, an ack is the outcome."""
    is_executing = runs_only_once = is_revoked = False

    def __init__(self, job: Job, consumer: "Consumer") -> None:
        self.job, self.consumer = job, consumer
        self.lease = lease = job.leases[0]
        job.attempting, job.began = job.leases, time.monotonic()
        self.heed_revocation(lease.row.headers)

    def heed_revocation(self, headers: str | None) -> None:
        """Have Celery discard a task that is marked. That settles its result and its chord."""
        if holds.is_revoked(self.lease.id, headers) and self.task_id not in state.revoked:
            self.is_revoked = True
            state.revoked.add(self.task_id)

    @property
    def task_id(self) -> str | None:
        return task_id_of(self.lease.payload)

    def is_still_ours(self) -> bool:
        """False if it has been given back, or another worker may have taken it over."""
        job = self.job
        if self.lease.interruption or time.monotonic() > job.renew_at + job.poller.lease_ms / 1500:
            self.end(exits.RELEASED)
        return self in self.consumer.held

    def may_execute(self, request: Request) -> bool:
        """False if its start has to be stored first. The request is then executed again."""
        self.runs_only_once = not request.task.acks_late
        if self.runs_only_once:
            try_again = partial(cast(WorkController, self.consumer.celery)._process_task, request)
            if not self.consumer.starts.use(self.lease, try_again):
                return False
        self.is_executing, self.job.began = True, time.monotonic()
        return True

    def start(self) -> None:
        self.lease.started_at = clock.now_ms()

    def ack(self) -> None:
        self.consumer.unacked.discard(self)
        self.consumer.on_room()

    def end(self, exit: Exit) -> None:
        """The first call counts."""
        if self.consumer.held.pop(self, None) is None:
            return
        job, self.job.attempting = self.job, ()
        if self.lease.started_at is not None:
            job.poller.pace.ran(seconds := time.monotonic() - job.began)
            self.consumer.starts.note_run(seconds, job.poller.pool.width)
        else:
            self.consumer.starts.stop_waiting(self.lease)
        if self.is_revoked:
            state.revoked.discard(self.task_id)  # so that Retry in the admin runs it
        job.poller.pool.on_done(job, {self.lease: cast(AttemptResult, exit)})  # or a removal
        self.ack()

    def fail(self, error: BaseException, traceback: str | None = None) -> None:
        failure = exits.fatal(error)
        text = exits.storable(traceback or failure.text, exits.MAX_ERROR_LENGTH)
        self.lease.reported_attempt = self.lease.attempt  # Celery has logged it
        self.end(exits.Failed(error, text, failure.summary, None))

    def interrupt(self) -> None:
        """End it without an outcome from Celery, as when the worker stops."""
        has_had_its_run = self.runs_only_once and self.lease.started_at is not None
        self.end(_cut_short() if has_had_its_run else exits.RELEASED)


class Handoff(Pool[Job]):
    """The pool whose jobs wait for Celery to have room."""

    def __init__(self, consumer: "Consumer", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._consumer, consumer.pool = consumer, self

    @property
    def idle(self) -> int:
        return self._consumer.room() - len(self.waiting)

    def submit(self, work: Sequence[Job]) -> None:
        try:
            results = _open([job.leases[0] for job in work], self._consumer.broker)
        except Error as error:
            logger.warning("Could not read the tasks that were claimed: %s", error)
            results = {job.leases[0]: exits.RELEASED for job in work}
        for job in work:
            if result := results.get(lease := job.leases[0]):
                self.on_done(job, {lease: result})
            else:
                self.waiting.append(job)
        self._consumer.note_limits(work[0].leases[0].store)
        self._consumer.on_claim()

    def close(self) -> None:
        pass


class Consumer:
    """What one channel consumes from the queues' table."""

    def __init__(
        self, broker: Broker, ring: Callable[[], None], call_soon: Callable[[], None]
    ) -> None:
        """Both ask for a call of `deliver`. `call_soon` may be cheaper on Celery's own thread."""
        self.ring, self._call_soon, self.broker = ring, call_soon, broker
        self.prefetch_count = 0
        self.pool: Handoff | None = None
        self.held: dict[Delivery, bool] = {}
        self.unacked: set[Delivery] = set()
        self.celery: WorkController | None = None
        """The worker whose tasks these are. Other programs may consume messages too."""
        self._callbacks: dict[str, Callable[[Raw, Delivery], None]] = {}
        self._workers: dict[Worker, threading.Thread] = {}
        self._has_changed = self._may_prefetch = self._is_handing_over = False
        self.starts = Starts(self._next_to_start, ring)
        self._watching = Chore("look for revoked tasks, pauses and limits", self._watch)
        self._limited: set[str] = set()
        """The queues that have limits now. A prefetched task would use one up while it waits."""
        self._unwanted: deque[Delivery] = deque()
        """Prefetched before their queue was paused or limited. `deliver` gives them back."""

    # Which queues

    def add(self, queue: str, callback: Callable[[Raw, Delivery], None]) -> None:
        self.broker.new_queue(queue)  # which checks its name
        if (celery := celery_worker()) is not None and queue in celery.app.amqp.queues:
            self.celery = celery
        self._callbacks[queue], self._has_changed = callback, True
        self.ring()

    def cancel(self, queue: str) -> None:
        """Give back its prefetched tasks at once, and let those that are running finish."""
        del self._callbacks[queue]
        self._restart()
        for worker in self._workers:
            worker.stop()
        for delivery in list(self.held):
            is_waiting = delivery.is_followed and not delivery.is_executing
            if is_waiting and delivery.lease.store.queue.name == queue:
                delivery.end(exits.RELEASED)

    def close(self) -> None:
        self._callbacks.clear()
        for delivery in list(self.held):
            delivery.interrupt()
        for worker in self._workers:
            worker.stop_now()
        for thread in self._workers.values():
            thread.join(2 * LAST_ACKS)

    def _restart(self) -> None:
        self.pool, self._has_changed = None, True
        self.ring()

    def _start_worker(self) -> None:
        """A `Worker` serves a fixed list of queues. Earlier ones finish what they have."""
        self._has_changed = False
        self._workers = {old: thread for old, thread in self._workers.items() if thread.is_alive()}
        for old in self._workers:
            old.stop()
        if names := list(self._callbacks):
            stores = [Store.of(self.broker.new_queue(name)) for name in names]
            for store in stores:
                store.queue.handlers.append(Handler(_is_run_by_celery))
            # A prefetched task would take its group's turn. And only in the prefork pool does
            # it wait where it can still be revoked or given back.
            self._may_prefetch = bool(
                (celery := self.celery)
                and celery.pool.uses_semaphore
                and not celery.app.conf.get("worker_disable_prefetch")
                and not any(store.spec.groups for store in stores)
            )
            self._limited = {store.queue.name for store in stores if store.spec.is_limited}
            options = WorkerOptions(names, threads=self._width(), grace=math.inf, cron=False)
            worker = Worker(options, self._restart, stores=stores, make_pool=partial(Handoff, self))
            self._workers[worker] = threading.Thread(
                target=self._run, args=[worker], name="delayqueue-worker", daemon=True
            )
            self._workers[worker].start()

    def _run(self, worker: Worker) -> None:
        try:
            worker.run()
        except Exception:
            logger.exception("Could not claim Celery's tasks, and will try again.")
            time.sleep(RESTART_PAUSE)
            self._restart()

    # How much

    def room(self) -> int:
        """How many more messages Celery can take now."""
        room = (self.prefetch_count or conf.options().MAX_BATCH_SIZE) - len(self.unacked)
        if self.celery is not None and (self._limited or not self._may_prefetch):
            most = self.celery.max_concurrency or self._width()
            room = min(room, most - len(state.reserved_requests))
        return room - self._is_handing_over

    def _width(self) -> int:
        return int(self.celery.pool.num_processes or 1) if self.celery else 1

    def note_limits(self, in_force: Store) -> None:
        note = self._limited.add if in_force.spec.is_limited else self._limited.discard
        note(in_force.queue.name)

    def on_claim(self) -> None:
        if self.celery is not None:
            self.starts.note_claim()
        self.ring()

    def on_room(self) -> None:
        if (pool := self.pool) is not None:
            if pool.waiting:
                self._call_soon()
            if pool.awaited and pool.is_hungry:
                pool.awaited = False
                pool.ring()

    def deliver(self) -> bool:
        """Hand Celery as many messages as it has room for. False if there were none."""
        if self._has_changed:
            self._start_worker()
        while self._unwanted:
            if not (delivery := self._unwanted.popleft()).is_executing:
                delivery.end(exits.RELEASED)
        count = 0
        while self.starts.ready and not self._is_shutting_down():
            self.starts.ready.popleft()()
            count += 1
        for _ in range(self.room()):
            if (pool := self.pool) is None or not pool.waiting or self._is_shutting_down():
                break
            self._is_handing_over = True
            try:
                count += self._hand_over(pool)
            finally:
                self._is_handing_over = False
        if count:
            self.on_room()
            self._watching.run_within(WATCH_EVERY)
        return bool(count)

    def _is_shutting_down(self) -> bool:
        """Celery notes an exit status. In the solo pool it may be long before it acts on that."""
        return bool(self.celery) and int in (type(state.should_stop), type(state.should_terminate))

    def _hand_over(self, pool: Handoff) -> bool:
        try:
            job = pool.waiting.popleft()
        except IndexError:  # the dispatcher has just given it back
            return False
        callback = self._callbacks.get(job.poller.store.queue.name)
        if callback is None or time.monotonic() > job.stale_at:
            pool.on_done(job, job.give_back())
            return False
        delivery = Delivery(job, self)
        self.held[delivery] = True
        self.unacked.add(delivery)
        callback(delivery.lease.payload, delivery)
        return True

    # On the courier's thread

    def _next_to_start(self, ahead: int) -> list[Lease]:
        """Those without `acks_late` among so many of the next, or as many as slots are free."""
        waiting, held = (pool.waiting.copy() if (pool := self.pool) else ()), self.held.copy()
        prefetched = [each.lease for each in held if not each.is_executing]
        free = self._width() - (len(held) - len(prefetched))
        most = max(ahead, free)
        in_line = dict.fromkeys(chain(prefetched, *[job.leases for job in islice(waiting, most)]))
        tasks = cast(WorkController, self.celery).app.tasks
        return [
            lease
            for lease in islice(in_line, most)
            if not getattr(tasks.get(lease.task_name), "acks_late", True)
        ]

    def revoke(self, task_id: str) -> None:
        revoke = partial(self.broker.revoke, [task_id])
        Chore("revoke a task's retry", revoke, CHANGES).run_within(0)

    def _watch(self) -> float | None:
        """Read what has become of the tasks held here, since a full worker does not peek."""
        held = list(self.held.copy())
        for store, some in grouped(held, lambda each: each.lease.store).items():
            headers = store.table.read(store.kind, [each.lease for each in some], "headers")
            for each in some:
                each.heed_revocation(headers.get(each.lease.id))
            self._heed_controls(store, [x for x in some if x.is_followed and not x.is_executing])
        return WATCH_EVERY if held else None

    def _heed_controls(self, claimed_from: Store, prefetched: list[Delivery]) -> None:
        """Have tasks given back if their queue is paused, or its limits are not their claim's."""
        if not prefetched:
            return
        controls = limits.controls(claimed_from)
        in_force = limits.under(Store.at(claimed_from.queue, *claimed_from.location), controls)
        self.note_limits(in_force)
        if controls.is_paused or in_force.spec is not claimed_from.spec:
            self._unwanted += prefetched
            self.ring()


def _is_run_by_celery(message: object) -> None:
    raise AssertionError("A worker serves only queues with a handler, but never calls this one.")


def _open(leases: list[Lease], broker: Broker) -> Results:
    """Decode one claim's messages. Return results for those that must not be delivered."""
    store, results, subjects = leases[0].store, Results(), {}
    lapsed = [lease for lease in leases if lease.row.lapseCount]
    marks = store.table.read(store.kind, lapsed, "progress") if lapsed else {}
    for lease in leases:
        try:
            if marks.get(lease.id):
                results[lease] = _cut_short()
            elif not lease.open():
                results[lease] = exits.NO_RESULT
            elif some := revocations.subjects_of(lease, task_id_of(lease.payload)):
                subjects[lease] = some
        except (InvalidPayload, AttributeError, LookupError, TypeError) as error:
            results[lease] = exits.unreadable(lease, error)
    if subjects:
        revocations.apply(broker.using, subjects)
    return results


def _cut_short() -> exits.Failed:
    reason = "Its worker stopped, and it may have run. Without acks_late, it is not run again."
    return exits.fatal(WorkerLostError(reason))
