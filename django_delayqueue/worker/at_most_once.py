"""At most once: that a message has started is stored before its handler is called."""

import json
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

from django.db import Error
from django.db.models import F

from ..core.registry import Handler
from ..db import PerRow, app_models
from ..db.base.sql import Reused
from ..db.columns import Id
from ..db.store import Store
from ..lifecycle import announce, exits, handler_context, trail
from ..lifecycle.exits import Exits, Removal, Results
from ..lifecycle.finish import emit_on_commit, finish, has_reactions
from ..lifecycle.lease import Lease
from ..retry import Fail, Retry
from ..steps.gathers import gather_id_of
from .log import logger
from .run import Run

_HAS_STARTED = "This at-most-once task was interrupted or raised Retry, and may not run again."
_LEASE_END = Reused(F("scheduledAt"))


class AtMostOnce:
    """Stores that messages have started, so that no crash can make them run again.

    An at-most-once queue deletes the row. Elsewhere the row stays readable, and its trail says that
    it has started.
    """

    def __init__(self, store: Store, handler: Handler) -> None:
        self._is_whole_queue = store.spec.delivery == "at-most-once"
        self._store = store.require_keys() if self._is_whole_queue else store
        self._picks = handler.is_at_most_once

    def applies_to(self, lease: Lease) -> bool:
        return self._is_whole_queue or (self._picks is not None and self._picks(lease.payload))

    def applies_to_any(self, leases: Sequence[Lease]) -> bool:
        return any(map(self.applies_to, leases))

    def failure(self, error: BaseException) -> exits.Failed:
        asks_again = isinstance(error, Retry) and not self._is_whole_queue
        return exits.fatal(Fail(_HAS_STARTED) if asks_again else error)

    def start(self, run: Run, leases: list[Lease]) -> list[Lease]:
        """Store the start, and return the leases that may be handled. The others get results."""
        ours = list(filter(self.applies_to, leases))
        # A child's row stays too, or after a crash nothing would tell its parent.
        staying = [each for each in ours if not self._is_whole_queue or gather_id_of(each.key)]
        leaving = [each for each in ours if each not in staying]
        try:
            refused = self._note(staying) | self._delete(leaving)
        except Error as error:
            logger.warning("Could not finish %r ahead of their handler: %s", ours, error)
            refused = dict.fromkeys(ours, exits.RELEASED)
        run.results |= refused
        return [lease for lease in leases if lease not in refused]

    def _delete(self, leases: list[Lease]) -> Results:
        """Delete the rows, and return results for any that could not be."""
        if not leases:
            return {}
        store, table = self._store, self._store.table
        # Each row becomes a `KeyLease`, which keeps the key's next message back until the run ends.
        changes = {
            "id": PerRow({lease.id: secrets.token_hex(16) for lease in leases}),
            "token": PerRow({lease.id: lease.token for lease in leases}),
            "expiresAt": _LEASE_END,
        }

        def take() -> tuple[dict[Id, Any], Exits]:
            with table.atomic_if(has_reactions(store, leases)):
                rows = table.take(store.kind, leases, app_models.KeyLease, changes)
                started: Exits = {lease: Removal.STARTED for lease in leases if lease.id in rows}
                return rows, finish(store, started, written=True, emit=None)

        rows, started = store.run(take)
        emit_on_commit(store, started, announce.emit)
        for lease in leases:
            if lease.id in rows:  # its history is written from this copy
                handler_context.OwnChange(lease, row=rows[lease.id])
                lease.has_row, lease.may_have_copy = False, True
        return {lease: exits.RELEASED for lease in leases if lease.id not in rows}

    def _note(self, leases: list[Lease]) -> Results:
        """Add the start to the trails, and return results for any that must not run."""
        if not leases:
            return {}
        store, refused = self._store, Results()
        trails = store.run(lambda: store.table.read(store.kind, leases, "trail"))
        for lease in leases:
            events = json.loads(trails.get(lease.id) or "[]")
            noted = trail.extended(events, "started", attempt=lease.attempt, owner=lease.owner)
            note = partial(store.table.update, store.kind, [lease], {"trail": json.dumps(noted)})
            if any(entry["event"] == "started" for entry in events):
                refused[lease] = exits.fatal(Fail(_HAS_STARTED))
            elif not store.run(note):
                refused[lease] = exits.RELEASED
        return refused
