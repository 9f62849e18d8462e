"""The keys that campaigns and cancel lists remember, and where a key stands as a result.

A key enters its campaign's memory in the transaction that offers it. So a remembered key that is
no longer in the queue has finished, and a worker never has to write here.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from django.db.models import Exists, Q, QuerySet

from ..core import clock
from ..core.clock import DAY_MS
from ..core.kinds import bounds_of
from ..core.utils import grouped
from ..db import PerRow, RowRef, app_models
from ..db.columns import chunks, text_refs
from ..db.store import Store
from ..lifecycle import bulk

if TYPE_CHECKING:
    from ..models import ArchivedMessage
    from ..models.pipeline import RememberedKey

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
    takes_from_others: bool = True
    """Whether it may replace the messages of other campaigns."""
    queue_was_empty: bool = False
    memory_was_empty: bool = False
    """What was empty at its commit is not searched. An insert fails if a key has come since."""

    def overlaps(self, other: Self) -> bool:
        """Whether both are for one campaign, or one changes the messages of every campaign."""
        spans = any(each.action != "offer" and each.campaign is None for each in (self, other))
        return spans or self.campaign == other.campaign


class Memory(NamedTuple):
    """The keys of one `KeyMemory`."""

    store: Store
    id: int
    campaign: str | None
    is_cancel_list: bool
    is_held: bool

    @classmethod
    def matching(cls, store: Store, *conditions: Q, **fields: object) -> list[Self]:
        """Return some of the queue's memories, by campaign."""
        rows = store.related_table(app_models.KeyMemory).order_by("campaign")
        return [
            cls(store, row.id, row.campaign or None, row.isCancelList, row.isHeld)
            for row in rows.filter(*conditions, queue=store.queue.name, **fields)
        ]

    @classmethod
    def cancel_lists(cls, store: Store) -> list[Self]:
        return cls.matching(store, isCancelList=True)

    @classmethod
    def of_offers(cls, store: Store, campaign: str | None) -> list[Self]:
        """Return the memory of the keys that a campaign has offered, if there is one."""
        return cls.matching(store, campaign=campaign or "", isCancelList=False)

    @classmethod
    def create(
        cls, store: Store, campaign: str | None, *, is_cancel_list: bool = False, lock: bool = False
    ) -> Self:
        """Return a memory, which is made if need be."""
        rows = store.related_table(app_models.KeyMemory)
        row, _ = (rows.select_for_update() if lock else rows).get_or_create(
            queue=store.queue.name, campaign=campaign or "", isCancelList=is_cancel_list
        )
        return cls(store, row.id, campaign, is_cancel_list, row.isHeld)

    @property
    def rows(self) -> "QuerySet[RememberedKey]":
        # A range, in which "0" is the character after the slash.
        rows = self.store.related_table(app_models.RememberedKey)
        return rows.filter(pk__gt=f"{self.id}/", pk__lt=f"{self.id}0")

    def walk(self) -> Iterator[list[str]]:
        """Yield its keys in order, some at a time."""
        for chunk in bulk.walk(self.rows):
            yield [id.partition("/")[2] for (id,) in chunk]

    def find(self, keys: Sequence[str]) -> dict[str, int | None]:
        """Return those of the keys that it has, each with the time at which it expires."""
        table = self.store.related_sql(app_models.RememberedKey)
        found = table.find(("id", "expiresAt"), "id", self._ids(keys))
        return {id.partition("/")[2]: expires_at for id, expires_at in found}

    def add(self, keys: Iterable[str], expires_at: int | None = None) -> None:
        """Remember those of the keys that it does not have yet."""
        rows = self.store.related_table(app_models.RememberedKey)
        new = [rows.model(id=id, expiresAt=expires_at) for id in sorted(self._ids(keys))]
        self.store.run(lambda: rows.bulk_create(new, bulk.CHUNK, ignore_conflicts=True))

    def note_offers(self, due_times: Mapping[str, int], known: Mapping[str, int | None]) -> None:
        """Remember offered keys. If another write has added one meanwhile, the insert fails."""
        table, now = self.store.related_sql(app_models.RememberedKey), clock.now_ms()
        start, new, later = f"{self.id}/", [], PerRow()
        # An expired key is inserted anew, since it may have been pruned or renewed meanwhile.
        expired = {key for key, until in known.items() if (until or clock.LATEST) <= now}
        for part in chunks(self._ids(sorted(expired & due_times.keys())), bulk.CHUNK):
            self.rows.filter(pk__in=part, expiresAt__lte=now).delete()
        for key in sorted(due_times):
            expires_at = None if self.campaign else _shared_expiry(max(due_times[key], now))
            if key not in known or key in expired:
                new.append((start + key, expires_at))
            elif expires_at is not None and expires_at > (known[key] or 0):
                later[start + key] = expires_at
        table.insert(("id", "expiresAt"), new)
        table.update("", text_refs(later), {"expiresAt": later})

    def remove(self, keys: Sequence[str]) -> int:
        parts = chunks(self._ids(keys), bulk.CHUNK)
        return sum(self.store.run(self.rows.filter(pk__in=part).delete)[0] for part in parts)

    def forget(self) -> int:
        """Remove all its keys, and return how many it had. A campaign's hold stays."""
        count = sum(map(self.remove, self.walk()))
        # The memory itself stays while a write may still add keys under its id.
        writes = self.store.related_table(app_models.BulkWrite).filter(isFinished=False)
        is_in_use = Exists(writes.filter(pKind__range=bounds_of(self.store.queue.name)))
        memories = self.store.related_table(app_models.KeyMemory)
        memories.filter(~is_in_use, pk=self.id, isHeld=False).delete()
        return count

    def _ids(self, keys: Iterable[str]) -> list[str]:
        start = f"{self.id}/"
        return [start + key for key in keys]


class Survey(NamedTuple):
    """Where some keys stand, for a write that offers them."""

    standings: dict[str, Standing]
    """A key that has none is new."""
    campaigns: dict[str, str | None]
    """Of the keys that are in the queue."""
    offered_at: dict[str, int]
    """Likewise."""
    known: dict[str, int | None]
    """What the write's own memory has of them."""
    is_on_hold: bool
    """Whether the write's campaign is."""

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

    def superseded(self, terms: Terms, committed_at: int) -> list[str]:
        """Return the keys whose messages have come since the write was checked, and must stay."""
        # Bounded, or no write could replace the message of a producer whose clock is far ahead.
        now = clock.now_ms()
        newer = [key for key, at in self.offered_at.items() if committed_at < at <= now]
        if terms.campaign:  # its writes go in order, so only a wrong clock makes one look newer
            newer = [key for key in newer if self.campaigns[key] != terms.campaign]
        theirs = [] if terms.takes_from_others else list(self.taken_from_others(terms))
        return newer + theirs if terms.can_update else []


def survey(store: Store, keys: Sequence[str], terms: Terms, *, lock: bool = False) -> Survey:
    """Look the keys up in the queue and in the memories. The preview and publishing both do."""
    listed: set[str] = set()
    known: dict[str, int | None] = {}
    own, of_the_queue = Q(campaign=terms.campaign or ""), Q(campaign="", isCancelList=True)
    for memory in (memories := Memory.matching(store, own | of_the_queue)):
        if memory.is_cancel_list:
            listed.update(memory.find(keys))
        elif terms.remember and not terms.memory_was_empty:
            known = memory.find(keys)
    table = store.table
    columns = "pKey", "campaign", "createdAt", "scheduledAt", "lockUuid", "workflow"
    if terms.queue_was_empty:
        live = []
    elif lock:  # or a message could finish before its update, which would then send it again
        live = table.find(columns, "id", list(table.lock_keys(store.kind, sorted(keys))))
    else:
        live = table.find(columns, "pKey", keys, pKind=store.kind)
    now, sends_once = clock.now_ms(), terms.remember and not terms.resend
    offered = [key for key, until in known.items() if sends_once and (until or clock.LATEST) > now]
    is_on_hold = any(memory.is_held for memory in memories)
    found = Survey(dict.fromkeys(offered, "finished"), {}, {}, known, is_on_hold)
    for key, campaign, created_at, due_at, token, workflow in live:
        found.campaigns[key], found.offered_at[key] = campaign, created_at
        is_ours = campaign == terms.campaign
        if sends_once and is_ours and (token or workflow):
            found.standings[key] = "running"
        elif is_ours or key not in found.standings:
            found.standings[key] = "held" if due_at is None else "waiting"
    found.standings.update(dict.fromkeys(listed, "left_out"))
    return found


def not_listed(store: Store, rows: Sequence["ArchivedMessage"]) -> list["ArchivedMessage"]:
    """Return those of some archived messages whose keys no cancel list keeps out."""
    for memory in Memory.cancel_lists(store):
        covered = [row for row in rows if memory.campaign in (None, row.campaign)]
        listed = memory.find([row.pKey for row in covered])
        left_out = {row for row in covered if row.pKey in listed}
        rows = [row for row in rows if row not in left_out]
    return list(rows)


def forget_unsent(store: Store, refs: Sequence[RowRef]) -> None:
    """Forget the keys of those of some locked messages that have never been attempted.

    A cancel list keeps them out from now on, and once they are allowed again they are new.
    """
    columns = "campaign", "pKey", "attemptCount", "lastAttemptAt", "workflow"
    rows = store.table.select(store.kind, refs, store.table.listed(columns))
    unsent = [(campaign, key) for campaign, key, *traces in rows if not any(traces)]
    for campaign, same in grouped(unsent, lambda pair: pair[0]).items():
        for memory in Memory.of_offers(store, campaign):
            memory.remove([key for _, key in same])


def remember_requeued(store: Store, rows: Sequence["ArchivedMessage"]) -> None:
    """Remember messages that are live again, or an import would send them twice.

    Only those never attempted can be missing: a cancel list removed them, or a table refused them.
    """
    unsent = [row for row in rows if not row.attemptCount]
    for campaign, same in grouped(unsent, lambda row: row.campaign).items():
        for memory in Memory.of_offers(store, campaign):
            expires_at = None if campaign else _shared_expiry(clock.now_ms())
            memory.add([row.pKey for row in same], expires_at)


def _shared_expiry(moment: int) -> int:
    """When the shared memory forgets a key. In whole days, so that most imports change none."""
    return min((moment // DAY_MS + SHARED_MEMORY_DAYS + 1) * DAY_MS, clock.LATEST)
