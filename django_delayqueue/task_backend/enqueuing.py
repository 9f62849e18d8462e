"""From calls to messages, and to the results that their callers get."""

from collections.abc import Sequence
from contextlib import nullcontext

from django.db import transaction

from ..core import clock
from ..core.registry import Declaration
from ..exceptions import DelayQueueError, InvalidArgument
from ..lifecycle.offer import offer_batch
from ..offers import Child, Offer, Outcome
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
        self.offer = Offer(
            call, at=task.run_after, priority=int(task.priority), can_update=False, group=call.group
        )
        self.is_new = False
        if task.key is not None:
            self.offer.key, result_id = results.keyed(call)
            self.offer.headers = {results.ID_HEADER: result_id}

    def as_child(self, sender: type) -> Child:
        if self.task.key is not None:
            raise InvalidArgument(f"{self.call.path} has a key, which a child cannot have.")

        def announce(key: str) -> None:
            if signals.task_enqueued.receivers:
                status, now = TaskResultStatus.READY, clock.now()
                result = results.build(self.task, key, self.call, status, enqueued_at=now)
                signals.task_enqueued.send_robust(sender, task_result=result)

        return Child(self.queue, self.offer, announce)


def enqueue(sender: type, entries: Sequence[Entry]) -> list[AnyResult]:
    batches = [(Store.of(batch[0].queue), batch) for batch in _batches(entries)]
    with transaction.atomic(batches[0][0].using) if len(batches) > 1 else nullcontext():
        for store, batch in batches:
            _offer(store, batch)
    for entry in entries:
        if entry.is_new:
            signals.task_enqueued.send_robust(sender, task_result=entry.result)
    return [entry.result for entry in entries]


def _batches(entries: Sequence[Entry]) -> list[list[Entry]]:
    """One for each kind, in one order of locking.

    An entry that would then overtake an earlier one of its ordered group goes in a later round.
    """
    batches: dict[tuple[int, str], list[Entry]] = {}
    latest: dict[tuple[str, str | None], tuple[int, str]] = {}
    for entry in entries:
        queue, group, round_ = entry.queue, entry.call.group, 0
        if group is not None and queue.spec.is_ordered(group):
            round_, kind_before = latest.get((queue.name, group), (0, queue.kind))
            round_ += queue.kind < kind_before
            latest[queue.name, group] = round_, queue.kind
        batches.setdefault((round_, queue.kind), []).append(entry)
    return [batches[each] for each in sorted(batches)]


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
