"""`poll` and `poll_many`."""

from functools import partial
from typing import Any

from django.db.models import Q

from ..core import clock, validation
from ..core.clock import Duration
from ..envelope import Envelope
from ..exceptions import InvalidPayload
from ..storage.store import Store
from . import attempts, consume
from .claim import Claimed, claim_due, next_due
from .events import announce
from .lease import Lease
from .waiting import Wait

DEFAULT_LEASE_MS = 5 * 60 * 1000


class Poll(Wait[list[Envelope[Any]]]):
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
            store.queue.lease_ms or DEFAULT_LEASE_MS
            if lease is None
            else validation.duration_ms(lease, "lease", positive=True)
        )
        self.where = None if where is None else store.checked_filter(where)
        self.owner = None if owner is None else validation.owner(owner)

    def look(self) -> list[Envelope[Any]]:
        envelopes: list[Envelope[Any]] = []
        while len(envelopes) < self.limit:
            claimed = self.store.run(partial(self._claim, self.limit - len(envelopes)))
            announce(claimed.discarded)
            opened = [envelope for claim in claimed.claims if (envelope := _open(claim))]
            envelopes += opened
            # Only what could not be delivered leaves room that another claim might fill.
            suspect = claimed.met_suspect and opened
            if suspect or not (claimed.discarded or len(opened) < len(claimed.claims)):
                break
        return envelopes

    def _claim(self, limit: int) -> Claimed:
        heads, now = next_due(self.store), clock.now_ms()
        self.next_due = min((head.due_at for head in heads if head.due_at > now), default=None)
        return claim_due(
            self.store, heads, limit, lease_ms=self.lease_ms, owner=self.owner, where=self.where
        )


def _open(claim: Lease) -> Envelope[Any] | None:
    try:
        claim.started_at = clock.now_ms()
        return claim.open()
    except InvalidPayload as error:
        dead = attempts.fatal(error)
    consume.end([claim], lambda _: dead)
    return None
