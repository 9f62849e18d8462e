"""From calls to messages, and to the results that their callers get."""

from collections.abc import Sequence
from contextlib import nullcontext

from django.db import transaction

from ..core import clock
from ..core.registry import Declaration
from ..exceptions import DelayQueueError, InvalidArgument
from ..lifecycle.offer import offer_rows
from ..lifecycle.rows import build_rows
from ..offers import Child, Offer, Outcome
from ..storage.store import Store
from . import results
from .calls import Call
from .definitions import AnyOfOurs
from .frameworks import AnyResult

MERGE_TRIES = 5


class Entry:
    result: AnyResult

    def __init__(self, task: AnyOfOurs, queue: Declaration, call: Call) -> None:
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

        def on_offered(key: str, created_at: int) -> None:
            self.mark_stored(key, created_at)
            self.announce(sender)

        return Child(self.queue, self.offer, on_offered)

    def mark_stored(self, key: str, created_at: int) -> None:
        """Make the result that `get_result` would read from the new row."""
        call, backend, priority = self.call, self.task.backend, self.offer.priority
        declared = call.declared_or_none() or self.task
        task = results.as_enqueued(declared, call, backend, self.queue.name, priority)
        id, enqueued_at = results.id_of(key, self.offer.headers), clock.to_datetime(created_at)
        self.result = results.build(task, id, call, "READY", enqueued_at=enqueued_at)
        self.is_new = True

    def announce(self, sender: type) -> None:
        results.signals_of(self.result).task_enqueued.send_robust(sender, task_result=self.result)


def enqueue(sender: type, entries: Sequence[Entry]) -> list[AnyResult]:
    batches = [(Store.of(batch[0].queue), batch) for batch in _batches(entries)]
    with transaction.atomic(batches[0][0].using) if len(batches) > 1 else nullcontext():
        for store, batch in batches:
            _offer(store, batch)
    for entry in entries:
        if entry.is_new:
            entry.announce(sender)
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
        rows = build_rows(store, [entry.offer for entry in entries])
        missed = []
        for entry, (key, outcome) in zip(entries, offer_rows(store, rows), strict=True):
            if outcome is Outcome.CREATED:
                entry.mark_stored(key, rows[0].createdAt)  # a batch has one time
            elif row := store.run(store.rows.filter(pKey=key).first):
                entry.result = results.of_row(row, entry.task.backend)
            else:  # the task with this key has just finished, and the key is free again
                missed.append(entry)
        if not (entries := missed):
            return
    raise DelayQueueError(
        f"The key {entries[0].task.key!r} is taken by a task that this transaction cannot see."
    )
