"""`poll`, `poll_many` and `claim`, which give envelopes."""

from functools import partial
from typing import Any, TypedDict, TypeVar

from django.db.models import Q

from ..core import clock, validation
from ..core.clock import Duration
from ..exceptions import InvalidPayload
from ..storage.store import Store
from . import attempts, consume
from .claim import Claimed, claim_due, next_due
from .lease import Lease
from .waiting import Wait

T = TypeVar("T")

DEFAULT_LEASE_MS = 5 * 60 * 1000


class PollOptions(TypedDict, total=False):
    wait: Duration | None
    lease: Duration | None
    where: Q | None
    owner: str | None


class Poll(Wait[list[Any]]):
    def __init__(
        self,
        store: Store,
        limit: int,
        *,
        wait: Duration | None = 0,
        lease: Duration | None = None,
        where: Q | None = None,
        owner: str | None = None,
    ) -> None:
        super().__init__(store, wait)
        self.limit = validation.count(limit, "limit")
        self.lease_ms = (
            store.spec.lease_ms or DEFAULT_LEASE_MS
            if lease is None
            else validation.duration_ms(lease, "lease", positive=True)
        )
        self.where = None if where is None else store.checked_filter(where)
        self.owner = None if owner is None else validation.owner(owner)

    def look(self) -> list[Any]:
        envelopes: list[Any] = []
        while len(envelopes) < self.limit:
            claimed = self.store.run(partial(self._claim, self.limit - len(envelopes)))
            opened = [envelope for lease in claimed.leases if (envelope := _open(lease))]
            envelopes += opened
            # Claim again only if some of those claimed could not be delivered.
            suspect = claimed.met_suspect and opened
            has_more = claimed.discarded or (claimed.has_changed and not claimed.leases)
            if suspect or not (has_more or len(opened) < len(claimed.leases)):
                break
        return envelopes

    def _claim(self, limit: int) -> Claimed:
        fronts, now = next_due(self.store), clock.now_ms()
        self.next_due = min((front.due_at for front in fronts if front.due_at > now), default=None)
        return claim_due(
            self.store, fronts, limit, lease_ms=self.lease_ms, owner=self.owner, where=self.where
        )


def claim_key(store: Store, key: str, *, owner: str | None, lease: Duration | None) -> list[Any]:
    """The envelope of a chosen message, if it is due."""
    where = Q(pKey=validation.key(key))
    return Poll(store.require_keys(), 1, where=where, owner=owner, lease=lease).run()


def first(envelopes: list[T]) -> T | None:
    return envelopes[0] if envelopes else None


def _open(lease: Lease) -> Any | None:
    try:
        lease.started_at = clock.now_ms()
        return lease.envelope() if lease.open() else None
    except InvalidPayload as error:
        dead = attempts.fatal(error)
    consume.end([lease], lambda _: dead)
    return None
