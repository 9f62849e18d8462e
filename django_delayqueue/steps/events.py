"""Sending an event to a message, and receiving it.

Both the sender and the write that suspends the receiver lock the message's row, and then look for
the other. So whichever comes second wakes the message.

An event does not change when it is received: the wait's record names it. The details of that record
say what is awaited, from which position on, and how many events had been received by then. So
nobody but the handler has to read the earlier events.
"""

import json
import secrets
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from ..core import clock, validation
from ..core.clock import Duration
from ..core.utils import grouped
from ..db import PerRow, RowRef, app_models
from ..db.columns import text_refs
from ..db.store import Store
from ..exceptions import EventTimeout, InvalidArgument
from ..lifecycle import blocking, encrypting, handler_context
from ..lifecycle.exits import as_json
from . import records
from .records import EVENT, EVENTS, RECEIVE, Owned, Record, checking

if TYPE_CHECKING:
    from .journal import Journal

MAX_WAITING_EVENTS = 1000
MAX_AWAITED = 100
OR = " | "
"""Between the names in the name of a wait for any of them."""


# Sending


def send(store: Store, key: str, event: str, payload: object) -> bool:
    """Store an event for the live message with this key, and wake it. False if there is none."""
    store.require_keys()
    name, key, now = _checked(event), validation.key(key), clock.now_ms()
    result = as_json(payload, f"payload of the event {name!r}")
    record = Record(secrets.token_hex(16), EVENT, name, 0, 0, now, now, result=result)
    if (is_live := store.run(partial(_send, store, key, record, count()))) is None:
        raise InvalidArgument(
            f"Message {key!r} has {MAX_WAITING_EVENTS:,} events that it has not received, "
            "which is the limit."
        )
    return is_live


def _checked(name: object) -> str:
    return validation.text(name, "name of an event", validation.MAX_KEY_LENGTH)


def _send(store: Store, key: str, event: Record, tries: Iterator[int]) -> bool | None:
    """Store the event, or return None if the message has too many.

    An exception in here would spoil the caller's transaction.
    """
    table, steps = store.table, records.table(store)
    with table.transaction():
        columns = ("id", "lockUuid", "workflow", "waitsFor", "scheduledAt", "payloadIsJson")
        found = table.find(columns, "pKey", [key], lock=True, pKind=store.kind)
        if not found:
            return False
        if next(tries) and steps.find(("id",), "id", [event.id]):  # a commit's answer was lost
            return True
        [(id, token, workflow, waits_for, due_at, is_json)] = found
        row, position = RowRef(id, key, None), 0
        if workflow is None:
            workflow = records.first_workflow_id(token or event.id, id)
            table.update(store.kind, [row], {"workflow": workflow})
        elif _is_full(store, workflow, position := _next_position(store, workflow)):
            return None
        is_secret = store.spec.encrypted or (not is_json and encrypting.is_encrypted(store, key))
        event = event._replace(position=position)
        steps.save(records.row(store, key, workflow, event, is_secret=is_secret), True)
        is_waiting = token is None and due_at is not None and due_at > event.startedAt
        if is_waiting and event.name in awaited_by(store, workflow, waits_for):
            blocking.end_wait(store, [row], [waits_for])
    return True


def _next_position(store: Store, workflow: str) -> int:
    latest = filter(None, [records.last(store, workflow, sort) for sort in EVENTS])
    return max((each.position for each in latest), default=-1) + 1


def _is_full(store: Store, workflow: str, sent: int) -> bool:
    """Whether it has too many unreceived events. They are counted only near the limit."""
    if sent < MAX_WAITING_EVENTS:
        return False
    wait = records.last(store, workflow, RECEIVE)
    if wait is not None and sent - wait.detail("received", 0) < MAX_WAITING_EVENTS:
        return False
    own = store.related_table(app_models.Step).filter(workflow=workflow)
    received = own.filter(sort=RECEIVE, result__isnull=False).count()
    return own.filter(sort=EVENT).count() - received >= MAX_WAITING_EVENTS


def awaited_by(store: Store, workflow: str, waits_for: str | None) -> Sequence[str]:
    """The names of the events that end the wait which a message's `waitsFor` names."""
    sort, _, name = (waits_for or "").partition("/")
    if sort != RECEIVE:
        return ()
    wait = records.last(store, workflow, RECEIVE, name=name) if OR in name else None
    return [name] if wait is None else names_of(wait)


# Receiving


class Inbox:
    """A workflow's events, and which of them its waits have taken."""

    def __init__(self, found: Iterable[Record] = ()) -> None:
        self.next_position = self.received = 0
        self._events: dict[object, Record] = {}
        self._waiting: defaultdict[str, deque[Record]] = defaultdict(deque)
        found = list(found)
        self.add([each for each in found if each.sort in EVENTS])
        taken = [self.taken_by(each) for each in found if each.has_event]
        ids, self.received = {each.id for each in taken if each is not None}, len(taken)
        for name, line in self._waiting.items():
            self._waiting[name] = deque(each for each in line if each.id not in ids)

    def add(self, sent: Iterable[Record]) -> None:
        for each in sorted(sent, key=attrgetter("position")):
            self.next_position = each.position + 1
            if each.sort == EVENT:
                self._waiting[each.name].append(each)
                self._events[each.id] = each
                if each.occurrence:  # 0.2.0 numbered them by name, and its waits give that number
                    self._events.setdefault((each.name, each.occurrence), each)

    def taken_by(self, wait: Record) -> Record | None:
        """The event that a finished wait has received."""
        given = wait.value
        return self._events.get((wait.name, given) if isinstance(given, int) else given)

    def takers(self, waits: Iterable[Record]) -> dict[str, Record]:
        """By the id of each event that one of these waits has received, that wait."""
        return {event.id: each for each in waits if (event := self.taken_by(each))}

    def earliest(self, names: Iterable[str]) -> Record | None:
        firsts = [line[0] for name in names if (line := self._waiting.get(name))]
        return min(firsts, key=attrgetter("position"), default=None)

    def take(self, event: Record) -> None:
        """Note that the earliest of its name has been received."""
        self._waiting[event.name].popleft()
        self.received += 1

    def unreceived(self) -> list[Record]:
        waiting = [each for line in self._waiting.values() for each in line]
        return sorted(waiting, key=attrgetter("position"))


def any_of(events: Iterable[str]) -> tuple[str, list[str]]:
    """The name of a wait for any of these events, and theirs. Their order makes no difference."""
    with checking("receive_any was refused: "):
        if isinstance(events, str) or not isinstance(events, Iterable):
            raise InvalidArgument(f"It needs a list of names, not {type(events).__name__}.")
        names = list(map(_checked, islice(events, MAX_AWAITED + 1)))
        if not 0 < len(names) <= MAX_AWAITED:
            raise InvalidArgument(f"It needs from 1 to {MAX_AWAITED} names.")
    names = sorted(set(names))
    if len(name := OR.join(names)) > validation.MAX_KEY_LENGTH:
        rest = OR + records.digest(*names)
        name = name[: validation.MAX_KEY_LENGTH - len(rest)] + rest
    return name, names


def names_of(wait: Record) -> list[str]:
    return list(wait.detail("events") or [wait.name])


def receive(
    journal: "Journal",
    call: Record,
    earlier: Record | None,
    names: Sequence[str],
    timeout: Duration | None,
) -> tuple[str, Any]:
    """Return the name and payload of the earliest of these events, or suspend the handler."""
    if (record := earlier) is None:
        with checking(f"The wait for the event {call} was refused: "):
            timeout_ms = None if timeout is None else validation.duration_ms(timeout, "timeout")
        record = call._replace(until=None if timeout_ms is None else clock.after(timeout_ms))
    if record.finishedAt is None:
        record = _wait(journal, record, names)
    if record.result is None:
        raise timeout_of(record)
    if (event := journal.inbox.taken_by(record)) is None:
        raise journal.without_records()
    return event.name, event.value


def timeout_of(record: Record) -> EventTimeout:
    """The error for a wait whose event did not come in time."""
    return EventTimeout(f"No event {record} came by {clock.to_datetime(record.until or 0)}.")


def _wait(journal: "Journal", record: Record, names: Sequence[str]) -> Record:
    """End a wait with its event or its timeout, or else suspend the handler."""
    store, workflow, inbox, now = journal.store, journal.workflow, journal.inbox, clock.now_ms()
    # Senders take turns, so no event that has not been read is earlier than one that has.
    if inbox.earliest(names) is None:
        read = partial(records.stretch, store, workflow, EVENT, inbox.next_position, results=True)
        inbox.add(journal.query(read))
    # A handler that has offered its own key again has passed its events on.
    is_replaced = handler_context.own_change(journal.lease) is not None
    event = None if is_replaced else inbox.earliest(names)
    record = record.with_details(events=names, start=inbox.next_position, received=inbox.received)
    if event is not None and _is_in_time(event, record):
        record = record.with_details(took=event.name)
        record = journal.write(record._replace(finishedAt=now, result=json.dumps(event.id)))
        inbox.take(event)
        return record
    # One that was sent after the deadline stays for a later wait.
    if event is not None or (record.until is not None and record.until <= now):
        return journal.write(record._replace(finishedAt=now))
    if record.id not in journal.records:
        record = journal.write(record)
    raise journal.suspension(record)


def _is_in_time(event: Record, wait: Record) -> bool:
    return wait.until is None or event.startedAt <= wait.until


def answered(store: Store, waits: Sequence[Owned]) -> Iterator[str]:
    """The ids of those unfinished waits whose event has been sent."""
    # Most waits are their workflow's first, and those can share a query.
    firsts = {workflow for workflow, wait in waits if not wait.detail("start")}
    sent = grouped(records.of_workflows(store, firsts, sort=EVENT), attrgetter("workflow"))
    for workflow, wait in waits:
        if start := wait.detail("start"):
            new = records.stretch(store, workflow, EVENT, start)
        else:
            new = [each.record for each in sent.get(workflow, ())]
        if wait.details is None:  # 0.2.0 did not note where its earlier events ended
            new = [each for each in new if each.startedAt >= wait.startedAt]
        names = names_of(wait)
        if any(each.name in names and _is_in_time(each, wait) for each in new):
            yield wait.id


# Passing events on to the message that takes another's place


def set_aside(store: Store, leaving: Iterable[RowRef]) -> dict[Any, str]:
    """Save the events that these have not received from being deleted with their other records.

    The rows must be locked, which keeps senders out. Returns what to `hand_over`, by the row's id.
    """
    ids, workflows = {row.workflow: row.id for row in leaving if row.workflow is not None}, {}
    sent = grouped(records.of_workflows(store, ids, sort=EVENT), attrgetter("workflow"))
    for old, same in sent.items():
        waits = records.read(store, old, sort=RECEIVE)
        if left := Inbox([*(each.record for each in same), *waits]).unreceived():
            workflows[ids[old]] = new = secrets.token_hex(16)
            positions = PerRow({each.id: position for position, each in enumerate(left)})
            changes = {"workflow": new, "position": positions, "occurrence": 0}
            records.table(store).update(store.kind, text_refs(positions), changes)
    return workflows


def hand_over(store: Store, key: str, workflow: str) -> None:
    """Give events that were set aside to the new message with this key, in the same transaction."""
    ids = text_refs(id for (id,) in records.find(store, ("id",), [workflow]))
    records.table(store).update(store.kind, ids, records.address(store, key, workflow))
    store.with_key(key).update(workflow=workflow)
    if store.spec.encrypted:  # they may come from a plain queue
        renew = encrypting.renewed_texts
        encrypting.rewrite(records.table(store), store.kind, ["result"], renew, ids, wait=True)
