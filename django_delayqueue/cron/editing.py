"""How an edit changes a stored schedule's next run. Every way of writing one comes here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from django.db import connections, transaction
from django.db.models import QuerySet

from .. import db
from ..core import clock, registry
from ..db import PerRow, RowRef, app_models
from ..exceptions import DelayQueueError
from ..lifecycle import encrypting
from .checking import DEFINITION, PROGRESS, TIMING, plain, refusal_of, require_valid
from .timetables import tasks, timetable_of

if TYPE_CHECKING:
    from ..models import StoredSchedule


def follow_edit(
    row: StoredSchedule, before: StoredSchedule | None, using: str, *, check: bool = True
) -> None:
    """Update the row's next run after an edit. `before` is the stored row, and is locked."""
    if before is None:
        changed = set(DEFINITION)
        row.next_run_at = row.last_run_at = row.last_skipped_at = row.mark = None
        row.skipped = 0
    else:
        changed = {name for name in DEFINITION if getattr(row, name) != getattr(before, name)}
        copy_fields(before, row, PROGRESS)
    # Even a schedule that has stopped being valid can be paused and resumed.
    if check and changed - {"enabled"}:
        require_valid(row, using)
    now = clock.now_ms()
    if changed & TIMING:
        _start_afresh(row, _owed(before, now) if before else None, now)
    if changed:
        row.error = ""
        if row.next_run_at and is_put_off(row):
            row.look_at = max(row.next_run_at, clock.to_datetime(now))


@contextmanager
def following_edits(rows: QuerySet[StoredSchedule]) -> Iterator[None]:
    """Wrap SQL that may edit these rows. Call it in a transaction, which a bad edit undoes."""
    before = {row.pk: row for row in locked(rows.order_by("pk"))}
    yield
    edited = list(rows_in(rows.db).filter(pk__in=before))
    for row in edited:
        had_queue = bool(row.queue)
        tidy(row)
        follow_edit(row, before[row.pk], rows.db)
        if not had_queue:  # it has now been given its task's
            rows_in(rows.db).filter(pk=row.pk).update(queue=row.queue)
    save_progress(rows.db, edited)
    # Such as those that have been moved to an encrypted queue.
    names = registry.encrypted_names()
    if secret := [RowRef(row.pk, str(row.pk), None) for row in edited if row.queue in names]:
        renew = encrypting.renewed_texts
        encrypting.rewrite(table(rows.db), "", ["payload"], renew, secret, wait=True)


def tidy(row: StoredSchedule) -> None:
    """Turn what was assigned to a row into what its columns store, and fill in a task's queue."""
    make_plain(row, DEFINITION - {"payload"})
    if row.task or not refusal_of(row.queue, row.payload):  # or it stays, for the checks to refuse
        make_plain(row, ["payload"])
    if row.task and not row.queue:
        with suppress(DelayQueueError):
            tasks().require_registered(row.task)  # a path from a form must not be imported
            row.queue = tasks().queue_of(row.task, "").name


def make_plain(row: StoredSchedule, names: Iterable[str]) -> None:
    """Turn the values of these fields into what their columns store."""
    for name in names:
        setattr(row, name, plain(name, getattr(row, name)))


def is_put_off(row: StoredSchedule) -> bool:
    """Whether a worker has failed to offer its next run."""
    return row.next_run_at is not None and row.look_at != row.next_run_at


def move_on(row: StoredSchedule, next_run: int | None) -> None:
    """Set the row's next run, which is also when a worker next looks at it."""
    row.next_run_at = row.look_at = None if next_run is None else clock.to_datetime(next_run)


def save_progress(using: str, rows: Sequence[StoredSchedule]) -> None:
    """Write locked rows. Not with `bulk_update`, which takes a second for a thousand."""
    sql = table(using)
    changes = {
        name: PerRow({row.pk: sql.fields[name].get_prep_value(getattr(row, name)) for row in rows})
        for name in sorted(PROGRESS)
    }
    # Without waiting, since MySQL may scan a small table, and meet a row that a view has locked.
    sql.update("", [RowRef(row.pk, str(row.pk), None) for row in rows], changes, wait=False)


def copy_fields(source: StoredSchedule, target: StoredSchedule, names: Iterable[str]) -> None:
    for name in names:
        setattr(target, name, getattr(source, name))


def table(using: str) -> db.Table:
    return db.of(connections[using], app_models.StoredSchedule).table


def rows_in(using: str) -> QuerySet[StoredSchedule]:
    return app_models.StoredSchedule._base_manager.using(using)


@contextmanager
def edit_transaction(using: str) -> Iterator[None]:
    """Open an edit's transaction. Django begins it, so a slow `post_save` meets no idle limit."""
    with transaction.atomic(using), table(using).transaction():
        yield


def locked(rows: QuerySet[StoredSchedule], *, skip: bool = False) -> QuerySet[StoredSchedule]:
    """Select these rows for update. With `skip`, pass over those that are locked."""
    # On PostgreSQL a full lock would conflict with inserting a row that has a foreign key to it.
    no_key = connections[rows.db].features.has_select_for_no_key_update
    return rows.select_for_update(skip_locked=skip, no_key=no_key)


def _owed(row: StoredSchedule, now: int) -> int | None:
    """The latest tick whose time has come, if no worker has got to it yet."""
    first = clock.to_ms(row.next_run_at) if row.next_run_at else None
    if first is None or first > now:
        return None
    with suppress(DelayQueueError):
        return max([first, *timetable_of(row).newest(max(first, row.mark or 0), now, 1)])
    return first


def _start_afresh(row: StoredSchedule, owed: int | None, now: int) -> None:
    """Set the next run: the tick that is owed, or else the first to come that was not offered."""
    row.mark = max(row.mark or now, now)
    row.next_run_at = row.look_at = None
    if not row.enabled:
        return
    try:
        timetable = timetable_of(row)
    except DelayQueueError:
        row.look_at = clock.to_datetime(now)  # for a worker to report
        return
    move_on(row, owed if owed and timetable.covers(owed) else timetable.first_after(row.mark))
