"""Turning calls of tasks into messages, and into the results that their callers get."""

import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from django.db import Error, transaction

from ..core import clock, validation
from ..core.kinds import EXACTLY_ONCE, way_of
from ..core.registry import Declaration
from ..core.utils import grouped
from ..db import transactions
from ..db.columns import chunks
from ..db.store import Store
from ..exceptions import DelayQueueError, InvalidArgument
from ..lifecycle.deleting import drop
from ..lifecycle.offer import offer_rows
from ..lifecycle.rows import build_rows
from ..offers import Child, Offer, Outcome
from . import frameworks, ids, queues, replaced_calls, results
from .calls import Call
from .definitions import AnyOfOurs, invalid
from .frameworks import AnyResult

if TYPE_CHECKING:
    from ..models import AbstractDelayedMessage


logger = logging.getLogger("django_delayqueue")

KEY_TRIES = 5


KEYS_PER_QUERY = 500


class Entry:
    """One call on its way into a queue."""

    result: AnyResult
    is_new = False
    """False if an identical call has absorbed it."""

    def __init__(self, task: AnyOfOurs, queue: Declaration, call: Call) -> None:
        self.task, self.queue, self.call = task, queue, call
        self.offer = Offer(
            call, at=task.run_after, priority=int(task.priority), can_update=False, group=call.group
        )
        if lifetime := validation.optional_duration_ms(task.expires, "expires"):
            delay = 0 if task.run_after is None else clock.to_ms(task.run_after) - clock.now_ms()
            self.offer.expires = (max(delay, 0) + lifetime) / 1000
        if task.key is not None:
            self.offer.key = ids.key_of(call)
            self.offer.headers = ids.keyed_headers(self.offer.key)

    def as_child(self, sender: type) -> Child:
        """The call as a child, for a `gather` to offer."""
        if self.task.key is not None:
            raise InvalidArgument(f"{self.call.path} has a key, which a child cannot have.")

        self.offer.headers = ids.child_headers()

        def on_offered(key: str, created_at: int) -> None:
            self.mark_stored(key, created_at)
            self.announce(sender)

        return Child(self.queue, self.offer, on_offered)

    def mark_stored(self, key: str, created_at: int) -> None:
        """Make the result that `get_result` would read from the new row."""
        call, backend, priority = self.call, self.task.backend, self.offer.priority
        declared = call.declared_or_none() or self.task
        task = results.as_enqueued(declared, call, backend, self.queue.name, priority)
        id, enqueued_at = ids.id_of(key, self.offer.headers), clock.to_datetime(created_at)
        self.result = results.build(task, id, call, "READY", enqueued_at=enqueued_at)
        self.is_new = True

    def announce(self, sender: type) -> None:
        """Send `task_enqueued`. A receiver's failed query must not undo the call's transaction."""
        signal = results.signals_of(self.result).task_enqueued
        if not frameworks.of(self.result.task).hears_enqueued():
            signal.send_robust(sender, task_result=self.result)
            return
        using = Store.of(self.queue).using
        try:
            with transaction.atomic(using):
                answers = signal.send_robust(sender, task_result=self.result)
                if any(isinstance(answer, Error) for _, answer in answers):
                    transaction.set_rollback(True, using)
        except Error:
            logger.exception("A receiver of task_enqueued hid a failed query.")
        if transaction.get_rollback(using):  # as after a deadlock on InnoDB
            raise DelayQueueError("A receiver of task_enqueued has lost the call's transaction.")


def enqueue(sender: type, entries: Sequence[Entry]) -> list[AnyResult]:
    """Store all of the calls or none."""
    if not entries:
        return []
    # Receivers run before the commit, or a worker could send `task_started` ahead of them.
    is_heard = any(each.hears_enqueued() for each in {frameworks.of(e.task) for e in entries})
    has_keys = any(each.offer.key is not None for each in entries)
    if is_heard or has_keys or len({each.queue.kind for each in entries}) > 1:
        store = Store.of(entries[0].queue)

        def write() -> None:
            with store.table.transaction(savepoint=True):
                _store_and_announce(sender, entries)

        transactions.run(store.connection, write, may_repeat=False)
    else:
        _store_and_announce(sender, entries)
    return [entry.result for entry in entries]


def _store_and_announce(sender: type, entries: Sequence[Entry]) -> None:
    for part in _without_repeats(entries):
        _store(part)
    for entry in entries:
        if entry.is_new:
            entry.announce(sender)


def _without_repeats(entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
    """Cut the list wherever a key comes again, so that the later call meets the earlier one."""
    start, seen = 0, set[str]()
    for index, entry in enumerate(entries):
        if entry.offer.key is not None:
            if entry.offer.key in seen:
                yield entries[start:index]
                start, seen = index, set()
            seen.add(entry.offer.key)
    yield entries[start:]


def _store(entries: Sequence[Entry]) -> None:
    """Offer entries with distinct keys, and try again with those that lose a race for theirs."""
    for _ in range(KEY_TRIES):
        batches = _batches(_make_way(entries))
        if not (entries := [entry for batch in batches for entry in _offer(batch)]):
            return
    raise DelayQueueError(
        f"The key {entries[0].task.key!r} is taken by a task that this transaction cannot see."
    )


def _batches(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Divide entries into a batch for each kind, in one order of locking.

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


def _offer(entries: list[Entry]) -> list[Entry]:
    """Offer entries of one kind, and return those whose keys another caller has just taken."""
    store, beaten = Store.of(entries[0].queue), []
    rows = build_rows(store, [entry.offer for entry in entries])
    for entry, (key, outcome) in zip(entries, offer_rows(store, rows), strict=True):
        if outcome is Outcome.IGNORED:
            beaten.append(entry)
        else:
            entry.mark_stored(key, rows[0].createdAt)  # a batch has one time
    return beaten


def _make_way(entries: Sequence[Entry]) -> list[Entry]:
    """Deal with unfinished calls that have these keys, and return the entries to offer.

    An entry with the same arguments as the earlier call is absorbed, and gets that call's result.
    Otherwise it replaces that call, which goes to the archive under its own id, so that its caller
    reads what really became of it.

    Call it in the transaction that offers them. No two of them may have the same key.
    """
    absorbed = set()
    with_keys = [entry for entry in entries if entry.offer.key is not None]
    for name, same in sorted(grouped(with_keys, lambda entry: entry.queue.name).items()):
        # A deploy, or `using(delivery=...)`, may have put the earlier call in another kind.
        ours = queues.of_backend(same[0].task.backend)
        stores = {queue.kind: Store.of(queue) for queue in ours if queue.name == name}
        for part in chunks(sorted(same, key=lambda entry: str(entry.offer.key)), KEYS_PER_QUERY):
            absorbed |= _meet(stores, {str(entry.offer.key): entry for entry in part})
    return [entry for entry in entries if entry not in absorbed]


def _meet(stores: dict[str, Store], entries: dict[str, Entry]) -> set[Entry]:
    """Return the entries that repeat an earlier call of their key. The others replace theirs."""
    for entry in entries.values():
        entry.is_new = entry.offer.can_update = False
    # Locked until the caller commits. One that absorbs a call must not start before then, or it
    # would miss what the caller has written.
    rows = [
        row
        for kind, store in sorted(stores.items())
        for row in store.by_id(store.table.lock_keys(kind, list(entries))).values()
    ]
    absorbed = set()
    for row in rows:
        entry = entries[row.pKey]
        if entry.call.has_arguments_of(results.call_of(row)):
            entry.result = results.of_row(row, entry.task.backend)
            absorbed.add(entry)
    for row in rows:
        if (entry := entries[row.pKey]) not in absorbed:
            _replace(stores[row.pKind], row, entry)
    return absorbed


def _replace(store: Store, row: "AbstractDelayedMessage", entry: Entry) -> None:
    if store.kind != entry.queue.kind and row.is_running:
        # Only within a kind does a message wait for its key. Any kind can call any function.
        if EXACTLY_ONCE in (way_of(store.kind), way_of(entry.queue.kind)):
            raise invalid(
                entry.task,
                f"A call with the key {entry.task.key!r} is running, and only one of the two is "
                "exactly-once, so they could overlap. Give all calls of a key the same delivery.",
            )
        entry.queue = store.queue
    replaced_calls.archive(store, row, results.call_of(row).keep_ms)
    if store.kind == entry.queue.kind:
        entry.offer.can_update = True
    else:
        drop(store, row.pKey)
