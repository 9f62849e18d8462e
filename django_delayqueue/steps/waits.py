"""The kinds of wait. What an exit, a hold and the admin need to know of one is in its class here.

A wait leaves a record of its `sort`, and suspends the handler. Whatever ends it locks the message
and calls `blocking.end_wait`. That wakes no message that is running or held, so `answered` is asked
again as a run is suspended and as a hold ends.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ..core.utils import grouped
from ..db import RowRef
from ..db.store import Store
from ..lifecycle import blocking
from ..lifecycle.lease import Lease
from . import events, gathers, records
from .records import GATHER, RAISED, RECEIVE, SLEEP, Owned, Record

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

Badge = tuple[str, "StrOrPromise"]
"""The state whose colour the timeline uses, and the text."""


class Wait:
    """One kind of wait. The defaults suit one that only time ends."""

    sort: str
    label: "StrOrPromise"
    """What the timeline calls it."""
    end_button: "StrOrPromise | None" = None
    """If an operator may end it, by setting its record's `finishedAt`."""
    while_waiting: Badge = "scheduled", _("waiting")
    once_answered: Badge = "due", _("answered")
    once_late: Badge = "due", _("time is up")
    """These two apply until the handler has come back to it."""

    def answered(self, store: Store, waits: Sequence[Owned]) -> Iterable[str]:
        """The ids of those unfinished waits for which what they wait for has happened."""
        return ()

    def note(self, wait: Record) -> str:
        """Tell an operator what it waits for, with `{name}`, `{until}` and `{ended}` to fill in."""
        raise NotImplementedError

    def sentence(self, *, has_deadline: bool) -> str:
        """The same in brief, for a page about what it holds up, with `{when}` to fill in."""
        raise NotImplementedError

    def once_finished(self, wait: Record) -> Badge:
        return "succeeded", gettext("done")

    def remark(self, wait: Record) -> str | None:
        """A line for the timeline."""
        return None


class Sleep(Wait):
    sort, label, end_button = SLEEP, _("sleep"), _("End sleep now")

    def note(self, wait: Record) -> str:
        return gettext(
            "It sleeps in “{name}” until {until}. If it is run before then, it goes back to "
            "sleep. To end the sleep, use “End sleep now” under Steps."
        )

    def sentence(self, *, has_deadline: bool) -> str:
        return gettext("That workflow sleeps, and wakes {when}.")


class NextAttempt(Wait):
    """The delay between a step's own attempts. A plain step's record is finished from the start."""

    sort, label, end_button = RAISED, _("step"), _("Try now")
    while_waiting = once_late = "retrying", _("retrying")

    def note(self, wait: Record) -> str:
        return gettext(
            "The step “{name}” has failed, and waits until {until} for its next attempt. To bring "
            "that forward, use “Try now” under Steps."
        )

    def sentence(self, *, has_deadline: bool) -> str:
        return gettext("A step of that workflow has failed, and is retried {when}.")

    def once_finished(self, wait: Record) -> Badge:
        return "failed", gettext("failed")


class Receive(Wait):
    sort, label = RECEIVE, _("wait for an event")
    once_answered = "due", _("event sent")

    def answered(self, store: Store, waits: Sequence[Owned]) -> Iterable[str]:
        return events.answered(store, waits)

    def note(self, wait: Record) -> str:
        count = len(events.names_of(wait))
        if wait.until is None:
            return ngettext(
                "It waits for the event “{name}”, with no timeout.",
                "It waits for any of the events “{name}”, with no timeout.",
                count,
            )
        return ngettext(
            "It waits for the event “{name}” until {until}. If it is run before then, it goes back "
            "to waiting.",
            "It waits for any of the events “{name}” until {until}. If it is run before then, it "
            "goes back to waiting.",
            count,
        )

    def sentence(self, *, has_deadline: bool) -> str:
        if has_deadline:
            return gettext("That workflow waits for an event, and times out {when}.")
        return gettext("That workflow waits for an event, with no timeout.")

    def once_finished(self, wait: Record) -> Badge:
        return super().once_finished(wait) if wait.has_event else ("expired", gettext("timed out"))

    def remark(self, wait: Record) -> str | None:
        took = wait.detail("took", wait.name)
        return None if took == wait.name else gettext("Received “%s”") % took


class Gather(Wait):
    sort, label = GATHER, _("gather")
    once_answered = "succeeded", _("ended")  # whether well or not, its children's counts say

    def answered(self, store: Store, waits: Sequence[Owned]) -> Iterable[str]:
        ids = {wait.gather: wait.id for _workflow, wait in waits if wait.gather}
        return [ids[id] for id, found in gathers.read(store, ids).items() if not found.pending]

    def note(self, wait: Record) -> str:
        return gettext("It waits for the children of “{name}”: {ended}.")

    def sentence(self, *, has_deadline: bool) -> str:
        return gettext("That workflow waits for its children.")

    def once_finished(self, wait: Record) -> Badge:
        return self.once_answered


KINDS = {kind.sort: kind for kind in (Sleep(), NextAttempt(), Receive(), Gather())}


def answered(store: Store, waits: Iterable[Owned]) -> set[str]:
    """Ask each kind about its own."""
    by_sort = grouped(waits, lambda each: each.record.sort)
    return {id for sort, same in by_sort.items() for id in KINDS[sort].answered(store, same)}


def wake_if_answered(store: Store, suspended: Iterable[Lease]) -> None:
    """Of messages that have just been suspended, wake those whose wait ended as they ran."""
    waits = {
        lease: Owned(lease.journal.workflow, lease.journal.awaited)
        for lease in suspended
        if lease.journal is not None and lease.journal.awaited is not None
    }
    ids = answered(store, waits.values())
    # With no token, since their leases have just ended.
    over = {RowRef(e.id, e.key, None): w.record for e, w in waits.items() if w.record.id in ids}
    blocking.end_wait(store, list(over), [wait.waits_for for wait in over.values()])


def ended_while_held(store: Store, held_at: Mapping[RowRef, int]) -> set[RowRef]:
    """Of messages that were held at these times, those whose wait has ended before its deadline.

    One whose wait has no deadline is made due in any case, and goes back to waiting if it has to.
    """
    rows = {row.workflow: row for row in held_at if row.workflow}
    if not rows:
        return set()
    waits_for = store.table.read(store.kind, list(rows.values()), "waitsFor")
    sorts = {each.partition("/")[0] for each in waits_for.values() if each}
    ended, unfinished = set(), []
    for each in [each for sort in sorts for each in records.of_workflows(store, rows, sort=sort)]:
        row, wait = rows[each.workflow], each.record
        if wait.until is None or wait.waits_for != waits_for[row.id]:
            continue
        if wait.finishedAt is None:
            unfinished.append(each)
        elif held_at[row] <= wait.finishedAt < wait.until:
            ended.add(row)
    ids = answered(store, unfinished)
    return ended | {rows[workflow] for workflow, wait in unfinished if wait.id in ids}


def current(store: Store, workflow: str, waits_for: str | None) -> Record | None:
    """The record of the wait that a message's `waitsFor` names. That wait may be over."""
    sort, _slash, subject = (waits_for or "").partition("/")
    if sort not in KINDS:
        return None
    return records.last(store, workflow, sort, **{"gather" if sort == GATHER else "name": subject})
