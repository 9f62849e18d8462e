"""From calls to messages, and to the results that their callers get."""

from collections.abc import Sequence
from contextlib import nullcontext

from django.db import transaction

from ..core import clock
from ..core.iterables import grouped
from ..core.registry import Declaration
from ..exceptions import DelayQueueError
from ..lifecycle.offer import offer_batch
from ..offers import Offer, Outcome
from ..storage.store import Store
from . import results
from .calls import Call
from .definitions import DelayQueueTask
from .framework import AnyResult, TaskResultStatus, signals

MERGE_TRIES = 5


class Entry:
    result: AnyResult

    def __init__(self, task: DelayQueueTask, queue: Declaration, call: Call) -> None:
        self.task, self.queue, self.call = task, queue, call
        self.offer = Offer(call, at=task.run_after, priority=int(task.priority), can_update=False)
        self.is_new = False
        if task.key is not None:
            self.offer.key, result_id = results.keyed(call)
            self.offer.headers = {results.ID_HEADER: result_id}


def enqueue(sender: type, entries: Sequence[Entry]) -> list[AnyResult]:
    groups = grouped(entries, lambda entry: entry.queue)
    stores = sorted(map(Store.of, groups), key=lambda store: store.kind)  # one order of locking
    with transaction.atomic(stores[0].using) if len(stores) > 1 else nullcontext():
        for store in stores:
            _offer(store, groups[store.queue])
    for entry in entries:
        if entry.is_new:
            signals.task_enqueued.send_robust(sender, task_result=entry.result)
    return [entry.result for entry in entries]


def _offer(store: Store, entries: list[Entry]) -> None:
    for _ in range(MERGE_TRIES):
        outcomes, now = offer_batch(store, [entry.offer for entry in entries]), clock.now()
        missed = []
        for entry, (key, outcome) in zip(entries, outcomes, strict=True):
            if outcome is Outcome.CREATED:
                result_id, entry.is_new = results.id_of(key, entry.offer.headers), True
                entry.result = results.build(
                    entry.task, result_id, entry.call, TaskResultStatus.READY, enqueued_at=now
                )
            elif row := store.run(store.rows.filter(pKey=key).first):
                entry.result = results.of_row(row, entry.task.backend)
            else:  # the task with this key has just finished, and the key is free again
                missed.append(entry)
        if not (entries := missed):
            return
    raise DelayQueueError(
        f"The key {entries[0].task.key!r} is taken by a task that this transaction cannot see."
    )
