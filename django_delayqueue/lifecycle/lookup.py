"""What a caller can learn of the work that it has offered."""

import json
from collections.abc import Sequence
from functools import partial

from .. import dialects
from ..core import clock, validation
from ..core.clock import Duration
from ..exceptions import ConfigurationError, InvalidArgument
from ..results import Progress, Result
from ..storage.store import Store
from . import handler_context
from .finish import still_held
from .lease import Lease
from .waiting import Wait


class ResultWait(Wait[Result | None]):
    def __init__(self, store: Store, key: str, wait: Duration | None) -> None:
        if store.queue.keep_ms == 0:
            raise ConfigurationError(
                f"{store.queue} keeps no results. Declare it with `keep`, such as keep=3600."
            )
        super().__init__(store.require_keys(), wait)
        self.key = validation.key(key)
        self._is_live = False

    def is_over(self, found: Result | None) -> bool:
        # An at-most-once message is in neither table while it runs.
        may_be_running = found is None and self.store.queue.delivery == "at-most-once"
        return not (self._is_live or may_be_running)

    def look(self) -> Result | None:
        store = self.store
        # In this order, so that a message that finishes in between is not missed.
        self._is_live = store.run(store.rows.filter(pKey=self.key).exists)
        history = store.related_table("ArchivedMessage").filter(pKind=store.kind, pKey=self.key)
        row = None if self._is_live else store.run(history.defer("payload").order_by("id").last)
        keep_ms = store.queue.keep_ms
        # A dead letter outlives `keep`, and would pass for the newest once a success is pruned.
        if row is None or (keep_ms and clock.after(-keep_ms) > clock.to_ms(row.finishedAt)):
            return None
        error = row.lastError if row.outcome == "failed" else None
        return Result(self.key, row.outcome, row.result, error, row.attemptCount, row.finishedAt)


def progress(store: Store, key: str) -> Progress | None:
    stored = store.run(store.rows.filter(pKey=key).values_list("progress", flat=True).first)
    return None if stored is None else Progress(stored["done"], stored["total"])


def report(claims: Sequence[Lease], done: float, total: float | None) -> bool:
    for name, value in (("done", done), ("total", 0 if total is None else total)):
        if type(value) not in (int, float) or not 0 <= value < 2**63:
            raise InvalidArgument(f"{name} must be a number, zero or more, not {value!r}.")
    stored = json.dumps({"done": done, "total": total})
    return any(claim.store.run(partial(_report, claim, stored)) for claim in claims)


def _report(claim: Lease, stored: str) -> bool:
    store = claim.store.require_keys()
    if handler_context.has_left_its_queue(claim):
        return True
    in_handler = store.queue.delivery == "exactly-once" and claim in handler_context.current.get()
    if in_handler and not dialects.server(store.connection).single_writer:
        # In the handler's transaction nobody would see it, and its row lock would block producers.
        claim.unsent_progress = stored
        return bool(still_held(store, [claim]))
    return bool(store.table.update(store.kind, [claim], {"progress": stored}))


def send_progress(claim: Lease) -> None:
    store, stored = claim.store, claim.unsent_progress
    written = store.table.update(store.kind, [claim], {"progress": stored}, wait=False)
    if written and claim.unsent_progress is stored:
        claim.unsent_progress = None
