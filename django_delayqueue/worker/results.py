"""Storing the results of runs, and making sense of those that found no row."""

from contextvars import copy_context
from dataclasses import dataclass, field

from ..db.store import Store
from ..lifecycle import announce, claim, handler_context, keys
from ..lifecycle.exits import NO_RESULT, AttemptResult, Exits, Failed, Released, Results, Succeeded
from ..lifecycle.finish import Emit, emit_on_commit, finish, has_reactions
from ..lifecycle.lease import Lease
from ..lifecycle.writes import archive_copies
from .log import logger


@dataclass
class Completed:
    """What became of the results that `complete` was given."""

    stored: Exits
    locked: list[Lease] = field(default_factory=list)
    """Still ours, but locked by an open transaction. To be tried again."""
    lost: list[Lease] = field(default_factory=list)
    unreleased: list[Lease] = field(default_factory=list)
    """Their keys could not be given up yet. To be completed again, with NO_RESULT."""


def complete(
    store: Store,
    results: Results,
    *,
    wait: bool = True,
    runs_are_over: bool = True,
    emit: Emit = announce.emit,
) -> Completed:
    """Store results. Unless `runs_are_over`, keys and places are kept until a second call."""
    # An at-most-once dead letter is stored second, and its group must not go on before that.
    with store.table.atomic_if(store.spec.delivery == "at-most-once" and bool(store.spec.groups)):
        if runs_are_over:
            return _complete(store, results, wait, emit)
        return copy_context().run(_complete_early, store, results, wait, emit)


def _complete_early(store: Store, results: Results, wait: bool, emit: Emit) -> Completed:
    handler_context.current.set(list(results))  # as when a handler acks its own message
    done = Completed(finish(store, results, wait=wait, emit=emit))
    _account_for_the_rest(store, results, done, wait, emit)
    return done


def _complete(store: Store, results: Results, wait: bool, emit: Emit) -> Completed:
    to_write = results
    if store.spec.delivery == "at-most-once":  # a result that has no row is stored from its copy
        to_write = {each: results[each] if each.has_row else NO_RESULT for each in results}
    done = Completed(finish(store, to_write, wait=wait, runs_are_over=True, emit=emit))
    ended = [lease for lease in done.stored if lease.may_have_copy]
    if len(done.stored) < len(results):
        unstored = [lease for lease in results if lease not in done.stored]
        _account_for_the_rest(store, results, done, wait, emit)
        # If somebody else has taken the row, they have copied its lease.
        ended += {each for each in unstored if each.has_row or each.may_have_copy} - {*done.locked}
    if ended:
        done.unreleased = keys.release(store, ended)
    return done


def _account_for_the_rest(
    store: Store, results: Results, done: Completed, wait: bool, emit: Emit
) -> None:
    """Tell why each result was not stored: its row is locked, lost, or changed by its handler."""
    missed = [
        each for each in results if each not in done.stored and results[each] is not NO_RESULT
    ]
    if missed and not wait:
        done.locked = claim.still_leased(store, [each for each in missed if each.has_row])
    rowless: dict[Lease, Succeeded | Failed] = {}
    replaced: dict[Lease, Succeeded | Failed] = {}
    for lease in missed:
        result, change = results[lease], handler_context.own_change(lease)
        if lease in done.locked:
            continue
        if recorded := store.queue._record_replaced(lease, result):
            replaced[lease] = recorded
        elif change is None:
            done.lost.append(lease)
            if not isinstance(result, Released):
                _warn(
                    "was replaced, removed or taken over while it ran: run not recorded",
                    lease,
                    result,
                )
        elif change.is_finished or not isinstance(result, Succeeded | Failed):
            continue
        elif isinstance(result, Failed) and store.spec.delivery != "at-most-once":
            _warn("failed after its handler had replaced or removed it", lease, result)
        else:
            rowless[lease] = result
    emit_on_commit(store, replaced, emit)
    done.stored = {**done.stored, **replaced}
    if rowless:
        done.stored = {**done.stored, **_finish_from_copies(store, rowless, emit)}


def _finish_from_copies(
    store: Store, results: dict[Lease, Succeeded | Failed], emit: Emit
) -> Exits:
    """Finish messages whose rows left, or were replaced by their own handlers, as they ran."""
    copies = [
        (lease, result, lease.own_change.row)
        for lease, result in results.items()
        if lease.own_change and lease.own_change.row is not None
        if isinstance(result, Failed) or store.spec.keep_ms != 0
    ]
    with store.table.atomic_if(len(copies) > 1 or has_reactions(store, results)):
        archive_copies(store, copies)
        stored = finish(store, results, written=True, runs_are_over=True, emit=None)
    emit_on_commit(store, stored, emit)
    return stored


def _warn(what: str, lease: Lease, result: AttemptResult) -> None:
    logger.warning("Message %r %s.", lease, what, exc_info=getattr(result, "error", None))
