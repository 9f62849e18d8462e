"""The keys that campaigns and cancel lists remember, and what a bulk write does with each key.

A key enters its campaign's memory in the transaction that offers it. So a remembered key that is
no longer in the queue has finished, and a worker never has to write here.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Self

from django.db.models import Q, QuerySet

from ..core import clock
from ..db import NewRow, PerRow, RowRef, app_models
from ..db.columns import chunks, text_refs
from ..db.queries import ByKey
from ..db.store import Store, states_at
from ..lifecycle import bulk, holds
from ..lifecycle.exits import Exits
from ..lifecycle.offer import write_rows
from ..lifecycle.prune import DAY_MS
from ..offers import Outcome

SHARED_MEMORY_DAYS = 30

Standing = Literal["left_out", "finished", "running", "held", "waiting"]


class Terms(NamedTuple):
    """How a write treats its keys."""

    action: str = "offer"
    campaign: str | None = None
    can_update: bool = True
    remember: bool = False
    """Whether its keys enter a memory: that of offered keys, or for a cancel the cancel list."""
    resend: bool = False


class Memory(NamedTuple):
    """The keys of one `KeyMemory`."""

    store: Store
    id: int
    campaign: str | None
    is_cancel_list: bool

    @classmethod
    def cancel_lists(cls, store: Store) -> list[Self]:
        rows = store.related_table(app_models.KeyMemory).filter(
            queue=store.queue.name, isCancelList=True
        )
        return cls._of(store, rows.order_by("campaign"))

    @classmethod
    def applying_to(cls, store: Store, campaign: str | None) -> list[Self]:
        """Return the campaign's memories, and the cancel list of the whole queue."""
        rows = store.related_table(app_models.KeyMemory).filter(queue=store.queue.name)
        own, shared = Q(campaign=campaign or ""), Q(campaign="", isCancelList=True)
        return cls._of(store, rows.filter(own | shared))

    @classmethod
    def create(cls, store: Store, campaign: str | None, *, is_cancel_list: bool) -> Self:
        row, _ = store.related_table(app_models.KeyMemory).get_or_create(
            queue=store.queue.name, campaign=campaign or "", isCancelList=is_cancel_list
        )
        return cls(store, row.id, campaign, is_cancel_list)

    @classmethod
    def _of(cls, store: Store, rows: QuerySet[Any]) -> list[Self]:
        return [cls(store, row.id, row.campaign or None, row.isCancelList) for row in rows]

    @property
    def rows(self) -> QuerySet[Any]:
        # A range, in which "0" is the character after the slash.
        rows = self.store.related_table(app_models.RememberedKey)
        return rows.filter(pk__gt=f"{self.id}/", pk__lt=f"{self.id}0")

    def keys(self) -> Iterator[str]:
        for chunk in bulk.walk(self.rows):
            yield from (id.partition("/")[2] for (id,) in chunk)

    def find(self, keys: Sequence[str]) -> dict[str, int | None]:
        """Return those of the keys that it has, each with the time at which it expires."""
        table = self.store.related_sql(app_models.RememberedKey)
        found = table.find(("id", "expiresAt"), "id", self._ids(keys))
        return {id.partition("/")[2]: expires_at for id, expires_at in found}

    def add(self, keys: Sequence[str]) -> None:
        """Remember keys for good, whether or not it has them already."""
        rows = self.store.related_table(app_models.RememberedKey)
        new = [rows.model(id=id) for id in sorted(self._ids(keys))]
        self.store.run(lambda: rows.bulk_create(new, bulk.CHUNK, ignore_conflicts=True))

    def note_offers(self, rows: Sequence[NewRow], known: Mapping[str, int | None]) -> None:
        """Remember offered keys. If another write has added one meanwhile, the insert fails."""
        table, now = self.store.related_sql(app_models.RememberedKey), clock.now_ms()
        expiries: dict[str, int | None] = dict.fromkeys(sorted(row.pKey for row in rows))
        if self.campaign is None:
            for row in rows:  # in whole days, so that most imports leave a known key as it is
                day = max(row.scheduledAt, now) // DAY_MS + SHARED_MEMORY_DAYS + 1
                expiries[row.pKey] = max(min(day * DAY_MS, clock.LATEST), known.get(row.pKey) or 0)
        new = [(f"{self.id}/{key}", at) for key, at in expiries.items() if key not in known]
        table.insert(("id", "expiresAt"), new)
        later = {f"{self.id}/{k}": at for k, at in expiries.items() if known.get(k, at) != at}
        table.update("", text_refs(later), {"expiresAt": PerRow(later)})

    def remove(self, keys: Sequence[str]) -> int:
        parts = chunks(self._ids(keys), bulk.CHUNK)
        return sum(self.store.run(self.rows.filter(pk__in=part).delete)[0] for part in parts)

    def forget(self) -> int:
        """Delete it, and return how many keys it had."""
        parts = ([id.partition("/")[2] for (id,) in chunk] for chunk in bulk.walk(self.rows))
        count = sum(map(self.remove, parts))
        self.store.related_table(app_models.KeyMemory).filter(pk=self.id).delete()
        return count

    def _ids(self, keys: Sequence[str]) -> list[str]:
        start = f"{self.id}/"
        return [start + key for key in keys]


class Survey(NamedTuple):
    """Where some keys stand, for a write that offers them."""

    standings: dict[str, Standing]
    """A key that has none is new."""
    campaigns: dict[str, str | None]
    """Of the keys that are in the queue."""
    known: dict[str, int | None]
    """What the write's own memory has of them."""

    def taken_from_others(self, terms: Terms) -> dict[str, str]:
        """Return the keys whose messages the write would take from another campaign."""
        return {
            key: campaign
            for key, campaign in self.campaigns.items()
            if terms.can_update
            and campaign is not None
            and campaign != terms.campaign
            and self.standings[key] in ("held", "waiting")
        }


def survey(store: Store, keys: Sequence[str], terms: Terms, *, lock: bool = False) -> Survey:
    """Look the keys up in the queue and in the memories. The preview and publishing both do."""
    listed: set[str] = set()
    known: dict[str, int | None] = {}
    for memory in Memory.applying_to(store, terms.campaign):
        if memory.is_cancel_list:
            listed.update(memory.find(keys))
        elif terms.remember:
            known = memory.find(keys)
    table, columns = store.table, ("pKey", "campaign", "scheduledAt", "lockUuid", "workflow")
    if lock:  # or a message could finish before it is updated, and the update would send it again
        live = table.find(columns, "id", list(table.lock_keys(store.kind, sorted(keys))))
    else:
        live = table.find(columns, "pKey", keys, pKind=store.kind)
    now, sends_once = clock.now_ms(), terms.remember and not terms.resend
    offered = [key for key, until in known.items() if sends_once and (until or clock.LATEST) > now]
    standings: dict[str, Standing] = dict.fromkeys(offered, "finished")
    for key, campaign, due_at, token, workflow in live:
        is_ours = campaign == terms.campaign
        if sends_once and is_ours and (token or workflow):
            standings[key] = "running"
        elif is_ours or key not in standings:
            standings[key] = "held" if due_at is None else "waiting"
    standings.update(dict.fromkeys(listed, "left_out"))
    return Survey(standings, {key: campaign for key, campaign, *_ in live}, known)


def offer(store: Store, rows: Sequence[NewRow], terms: Terms, *, hold: bool) -> Counter[str]:
    """Offer rows with distinct keys, in the caller's transaction, and count what became of them.

    They come marked `key_is_new`. If the queue has none of their keys, they stay so, and get a
    plain insert, which is the quickest. That fails if a key has been offered since the survey.

    With `hold`, all that are written are held. Without, only those that replace a held message.
    """
    standings, campaigns, known = survey(store, [row.pKey for row in rows], terms, lock=True)
    skipped = {k: why for k, why in standings.items() if why not in ("held", "waiting")}
    if terms.remember:
        # A key that stays another campaign's has not been offered by this one.
        theirs = [k for k, c in campaigns.items() if c != terms.campaign and not terms.can_update]
        others = {*theirs, *[key for key, why in skipped.items() if why == "left_out"]}
        memory = Memory.create(store, terms.campaign, is_cancel_list=False)
        memory.note_offers([row for row in rows if row.pKey not in others], known)
    wanted = [row for row in rows if row.pKey not in skipped]
    if campaigns:
        wanted = [row._replace(key_is_new=False) for row in wanted]
    elif all(row.group is None for row in wanted):  # a group's order is that of its ids
        wanted.sort(key=attrgetter("pKey"))  # the order in which every offer takes its locks
    outcomes = write_rows(store, wanted)
    counts: Counter[str] = Counter(skipped.values())
    counts.update({_COUNTED[outcome]: count for outcome, count in Counter(outcomes).items()})
    if hold or "held" in standings.values():
        held = {
            row.pKey: outcome
            for row, outcome in zip(wanted, outcomes, strict=True)
            if standings.get(row.pKey) == "held" or (hold and outcome is not Outcome.IGNORED)
        }
        written = [key for key, outcome in held.items() if outcome is not Outcome.IGNORED]
        bulk.act_on_keys(store, written, _not_running(store, None), holds.hold)
        counts["held"] = len(held)
    return counts


_COUNTED = {Outcome.CREATED: "new", Outcome.UPDATED: "replaced", Outcome.IGNORED: "unchanged"}


def is_on_hold(store: Store, campaign: str) -> bool:
    """Whether it was held as a whole, or has held messages and none waiting for its first run."""
    memories = store.related_table(app_models.KeyMemory).filter(
        queue=store.queue.name, campaign=campaign
    )
    if memories.filter(isHeld=True).exists():
        return True
    rows, held = store.messages.filter(campaign=campaign), states_at(clock.now_ms())["held"]
    waiting = rows.filter(scheduledAt__isnull=False, attemptCount=0, workflow=None)
    return rows.filter(held).exists() and not waiting.exists()


def not_listed(store: Store, rows: Sequence[Any]) -> list[Any]:
    """Return those of some archived messages whose keys no cancel list keeps out."""
    for memory in Memory.cancel_lists(store):
        covered = [row for row in rows if memory.campaign in (None, row.campaign)]
        listed = memory.find([row.pKey for row in covered])
        left_out = {row for row in covered if row.pKey in listed}
        rows = [row for row in rows if row not in left_out]
    return list(rows)


def cancel(store: Store, keys: Sequence[str], terms: Terms) -> int:
    """Cancel as a queryset does. A listed key goes even if it is running, or it may be retried."""
    rows = (_messages if terms.remember else _not_running)(store, terms.campaign)
    return bulk.act_on_keys(store, keys, rows, holds.cancel)


def reschedule(store: Store, due_times: Mapping[str, int], campaign: str | None) -> int:
    decide = partial(_to_own_times, due_times)
    return bulk.act_on_keys(store, due_times, _not_running(store, campaign), decide)


def _to_own_times(due_times: Mapping[str, int], store: Store, refs: Sequence[RowRef]) -> Exits:
    return holds.reschedule(store, refs, ByKey({ref.key: due_times[ref.key] for ref in refs}))


def _not_running(store: Store, campaign: str | None) -> QuerySet[Any]:
    return _messages(store, campaign).exclude(states_at(clock.now_ms())["running"])


def _messages(store: Store, campaign: str | None) -> QuerySet[Any]:
    # Not `store.rows`: naming the kind would let a planner look in the poll index.
    rows: QuerySet[Any] = store.model._base_manager.using(store.using)
    return rows if campaign is None else rows.filter(campaign=campaign)
