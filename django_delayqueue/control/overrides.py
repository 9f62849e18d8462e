"""Overriding the declared `concurrency` and `rate` of a queue or a group, in the database."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict

from ..core import clock, validation
from ..core.validation import Rate
from ..db import app_models
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..groups import permits
from ..lifecycle import limits
from ..offers import Limits
from . import earlier_runs, scope


class LimitChanges(TypedDict, total=False):
    """The keywords of `set_limits`. One that is left out stays, and None removes an override."""

    concurrency: int | None
    rate: str | None


def set_limits(store: Store, group: str | None, changes: Mapping[str, Any]) -> None:
    _check(changes)
    if group is None:
        store.run(lambda: _set_for_queue(store, changes))
    else:
        replace(scope.groups_of(store, group), **changes)  # which refuses a contradiction
        store.run(lambda: _set_for_group(store, group, changes))
    scope.wake(store)


def in_force(store: Store, group: str | None) -> Limits:
    """The limits that apply: each one's override, or else the declared one."""
    as_declared, as_set = declared(store, group), overridden(store, group)
    return Limits(as_set.concurrency or as_declared.concurrency, as_set.rate or as_declared.rate)


def declared(store: Store, group: str | None) -> Limits:
    if group is None:
        spec = scope.declared(store)
        return Limits(spec.concurrency, spec.rate)
    options = scope.groups_of(store, group)
    return Limits(1 if options.is_serial else options.concurrency, options.rate)


def overridden(store: Store, group: str | None) -> Limits:
    if group is None:
        controls = store.run(lambda: limits.controls(store))
        return Limits(controls.concurrency, controls.rate)
    return permits.overrides(store.run(lambda: permits.of_groups(store, [group])).get(group, ()))


def _check(changes: Mapping[str, Any]) -> None:
    if unknown := changes.keys() - set(Limits._fields):
        raise InvalidArgument(f"There is no limit {min(unknown)!r}: use concurrency or rate.")
    if not changes:
        raise InvalidArgument("Give concurrency or rate. None restores the declared one.")
    if changes.get("concurrency") is not None:
        validation.count(changes["concurrency"], "concurrency")
    if changes.get("rate") is not None:
        Rate.parse(changes["rate"])


def _set_for_queue(store: Store, changes: Mapping[str, Any]) -> None:
    with store.table.transaction():
        limits.lock(store, wait=True)
        if changes.get("concurrency") and limits.controls(store).concurrency is None:
            earlier_runs.expect_in_queue(store)
        elif changes.get("concurrency", 0) is None:
            earlier_runs.forget_in_queue(store)
        state = store.related_table(app_models.QueueState).filter(name=store.queue.name)
        state.update(**changes, limitsSetAt=clock.now_ms())


def _set_for_group(store: Store, group: str, changes: Mapping[str, Any]) -> None:
    with store.table.transaction():
        is_first = changes.get("concurrency") and overridden(store, group).concurrency is None
        permits.override(store, group, changes)
        if is_first and not scope.groups_of(store, group).has_places:
            earlier_runs.expect_in_group(store, group, changes["concurrency"])
        else:
            permits.look_again(store, {group: 0})  # there may be more room
