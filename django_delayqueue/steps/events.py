"""Sending an event to a message, and receiving it.

Both the sender and the write that suspends the receiver lock the message's row, and then look for
the other. So whichever comes second wakes the message.
"""

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from ..core import clock, validation
from ..core.clock import Duration
from ..core.utils import grouped
from ..db import PerRow, RowRef
from ..db.columns import text_refs
from ..db.store import Store
from ..exceptions import EventTimeout, InvalidArgument
from ..lifecycle import blocking, handler_context
from ..lifecycle.exits import Suspended, as_json
from ..lifecycle.lease import Lease
from . import records
from .records import EVENT, RECEIVE, Record, checking

if TYPE_CHECKING:
    from .journal import Journal

MAX_WAITING_EVENTS = 1000


def send(store: Store, key: str, event: str, payload: object) -> bool:
    """Store an event for the live message with this key, and wake it. False if there is none."""
    store.require_keys()
    name = validation.text(event, "name of an event", validation.MAX_KEY_LENGTH)
    key, now = validation.key(key), clock.now_ms()
    result = as_json(payload, f"payload of the event {name!r}")
    record = Record(secrets.token_hex(16), EVENT, name, 0, 0, now, now, result=result)
    if (is_live := store.run(lambda: _send(store, key, record))) is None:
        raise InvalidArgument(
            f"Message {key!r} has {MAX_WAITING_EVENTS:,} events that it has not received, "
            "which is the limit."
        )
    return is_live


def _send(store: Store, key: str, event: Record) -> bool | None:
    """Store the event, or return None if the message has too many.

    An exception in here would spoil the caller's transaction.
    """
    table = store.table
    with table.transaction():
        columns = ("id", "lockUuid", "workflow")
        found = table.find(columns, "pKey", [key], lock=True, pKind=store.kind)
        if not found:
            return False
        [(id, token, workflow)] = found
        row = RowRef(id, key, None)
        if workflow is None:
            workflow = records.first_workflow_id(token or event.id, id)
            table.update(store.kind, [row], {"workflow": workflow})
        sent = dict(records.find(store, ("id", "name"), [workflow], sort=EVENT))
        if event.id in sent:  # the answer to a commit was lost
            return True
        if len(sent) >= MAX_WAITING_EVENTS:
            waits = records.find(store, ("result",), [workflow], sort=RECEIVE)
            taken = sum(result is not None for (result,) in waits)
            if len(sent) - taken >= MAX_WAITING_EVENTS:
                return None
        occurrence = 1 + list(sent.values()).count(event.name)
        event = event._replace(occurrence=occurrence, position=len(sent))
        records.table(store).save(records.address(store, key, workflow) | event._asdict(), True)
        blocking.end_wait(store, [row], [f"{RECEIVE}/{event.name}"])
    return True


def set_aside(store: Store, leaving: Iterable[RowRef]) -> dict[Any, str]:
    """Save the events that these have not received from being deleted with their other records.

    The rows must be locked, which keeps senders out. Returns what to `hand_over`, by the row's id.
    """
    ids = {row.workflow: row.id for row in leaving if row.workflow is not None}
    columns = ("workflow", "position", "id", "name", "occurrence")
    sent = sorted(records.find(store, columns, ids, sort=EVENT))
    waits = records.find(store, ("workflow", "name", "result"), {e[0] for e in sent}, sort=RECEIVE)
    taken = Counter((workflow, name) for workflow, name, result in waits if result is not None)
    left = [(old, id, nth - taken[old, name]) for old, _, id, name, nth in sent]
    workflows = {}
    for old, same in grouped([each for each in left if each[2] > 0], itemgetter(0)).items():
        workflows[ids[old]] = new = secrets.token_hex(16)
        positions = PerRow({id: position for position, (_, id, _) in enumerate(same)})
        occurrences = PerRow({id: nth for _, id, nth in same})
        changes = {"workflow": new, "position": positions, "occurrence": occurrences}
        records.table(store).update(store.kind, text_refs(positions), changes)
    return workflows


def hand_over(store: Store, key: str, workflow: str) -> None:
    """Give events that were set aside to the new message with this key, in the same transaction."""
    ids = text_refs(id for (id,) in records.find(store, ("id",), [workflow]))
    records.table(store).update(store.kind, ids, records.address(store, key, workflow))
    store.with_key(key).update(workflow=workflow)


def receive(journal: "Journal", call: Record, timeout: Duration | None) -> Any:
    """Return the payload of the next event of the call's name, or suspend the handler."""
    journal.require_no_transaction(call)
    record = journal.begin(call)
    if record is None:
        with checking(f"The wait for the event {call} was refused: "):
            timeout_ms = None if timeout is None else validation.duration_ms(timeout, "timeout")
        record = call._replace(until=None if timeout_ms is None else clock.after(timeout_ms))
    if record.finishedAt is None:
        record = _wait(journal, record)
    if record.result is None:
        raise timeout_of(record)
    return journal.events[call.name, record.value].value


def timeout_of(record: Record) -> EventTimeout:
    """The error for a wait whose event did not come in time."""
    return EventTimeout(f"No event {record} came by {clock.to_datetime(record.until or 0)}.")


def _wait(journal: "Journal", record: Record) -> Record:
    """End a wait with its event or its timeout, or else suspend the handler.

    Events are never deleted on their own. The nth to be received is the nth that was sent.
    """
    name, now = record.name, clock.now_ms()
    taken = journal.events_taken[name]
    is_late = record.until is not None and record.until <= now
    if is_late and (name, taken + 1) not in journal.events:
        journal.load_new_events()
    # A handler that has offered its own key again has passed its events on.
    is_replaced = handler_context.own_change(journal.lease) is not None
    event = None if is_replaced else journal.events.get((name, taken + 1))
    if event is not None and (record.until is None or event.startedAt <= record.until):
        record = journal.write(record._replace(finishedAt=now, result=str(taken + 1)))
        journal.events_taken[name] += 1
        return record
    if is_late or event is not None:  # one that was sent after the deadline stays for a later wait
        return journal.write(record._replace(finishedAt=now))
    if record.id not in journal.records:
        journal.write(record)
    raise journal.suspension(record.until, f"{RECEIVE}/{name}", taken)


def arrived_meanwhile(store: Store, waits: Mapping[Lease, Suspended]) -> list[Lease]:
    """Of messages that have just been suspended, those whose event came as they ran."""
    workflows = [str(lease.workflow) for lease in waits]
    found = records.find(store, ("workflow", "name"), workflows, sort=EVENT)
    sent = Counter((workflow, f"{RECEIVE}/{name}") for workflow, name in found)
    return [
        lease
        for lease, wait in waits.items()
        if sent[lease.workflow, wait.waits_for] > wait.events_taken
    ]
