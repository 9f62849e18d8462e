"""What a consumer does with the envelopes and receipts that it holds."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..core import clock
from ..envelope import Envelope
from ..exceptions import InvalidArgument, ReportedFailure
from ..queues import Envelopes
from ..storage.store import Store
from . import attempts, handler_context, limits
from .attempts import AttemptResult
from .events import announce
from .finish import extend_leases, settle
from .lease import Lease


def ack(envelopes: Envelopes, result: Any) -> int:
    ending = attempts.returned(result)
    return end(claims_of(envelopes), lambda _: ending)


def reject(envelopes: Envelopes, due_at: int) -> int:
    handler_context.require_row(claims := claims_of(envelopes), "reject")
    return end(claims, lambda _: attempts.Snoozed(due_at))


def fail(envelopes: Envelopes, error: BaseException | str) -> int:
    if not isinstance(error, BaseException | str):
        raise InvalidArgument(
            f"error must be an exception or a string, not {type(error).__name__}."
        )
    exception = ReportedFailure(error) if isinstance(error, str) else error
    handler_context.require_row(claims := claims_of(envelopes), "fail")
    return end(claims, lambda claim: attempts.raised(claim, exception))


def extend(envelopes: Envelopes, lease_ms: int) -> int:
    groups = _by_store(claims_of(envelopes)).items()
    return sum(store.run(partial(_extend, store, claims, lease_ms)) for store, claims in groups)


def end(claims: Iterable[Lease], ending_of: Callable[[Lease], AttemptResult]) -> int:
    count = 0
    for store, group in _by_store(claims).items():
        for claim in group:
            claim.ending = ending_of(claim)
        settled = store.run(partial(_settle, store, group))
        handler_context.after_ending(settled)
        announce(settled)
        count += len(settled)
    return count


def claims_of(envelopes: Envelopes) -> list[Lease]:
    one = isinstance(envelopes, Envelope | str) or not isinstance(envelopes, Iterable)
    given: list[Any] = [envelopes] if one else list(envelopes)  # type: ignore[arg-type]
    for each in given:
        if not isinstance(each, Envelope | str):
            raise InvalidArgument(f"Expected an envelope or a receipt, not {type(each).__name__}.")
    claims = [Lease.from_receipt(each) if isinstance(each, str) else each._claim for each in given]
    found = {(claim.token, claim.id): claim for claim in claims if claim}
    # A handler's own receipt stands for the claim that the worker is about to ack.
    own = {(claim.token, claim.id): claim for claim in handler_context.current.get()}
    return [own.get(identity, claim) for identity, claim in found.items()]


def _by_store(claims: Iterable[Lease]) -> dict[Store, list[Lease]]:
    # Undeclared queues are made anew for each call, so they are told apart by kind.
    stores: dict[tuple[Any, ...], Store] = {}
    groups: dict[Store, list[Lease]] = {}
    for claim in claims:
        store = stores.setdefault((claim.store.kind, *claim.store.place), claim.store)
        groups.setdefault(store, []).append(claim)
    return dict(sorted(groups.items(), key=lambda group: group[0].kind))


def _settle(store: Store, claims: list[Lease]) -> list[Lease]:
    with store.table.atomic_if(limits.is_limited(store)):
        settled = settle(store, claims)
        limits.hand_back(store, handler_context.not_running(claims))
    return settled


def _extend(store: Store, claims: list[Lease], lease_ms: int) -> int:
    until = clock.after(lease_ms)
    limits.extend(store, claims, until)
    return len(extend_leases(store, claims, until)) + sum(
        map(handler_context.has_left_its_queue, claims)
    )
