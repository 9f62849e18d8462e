"""Pauses and overrides: a queue's on its own page, and a group's on the Groups page."""

from collections.abc import Sequence
from datetime import datetime

from django.contrib import messages
from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext

from ...control import overrides, pauses, scope
from ...core import clock
from ...core.utils import grouped
from ...db.store import Store, database_of
from ...exceptions import DelayQueueError, InvalidArgument
from ...groups import permits
from ...models import DelayedMessage, GroupPermit
from ...offers import Limits
from ...status.overview import Overview
from .. import display
from ..base import Context, Pages

ACTIONS = ("pause", "resume", "limits")
SHOWN = 50


def stores_of(overview: Overview, name: str) -> list[Store]:
    """A store of the queue for each database that it is in. There is always at least one."""
    where = overview.whereabouts(name)
    using = where.dead[0].db if where.dead else database_of(None, DelayedMessage)
    stores = list(where.stores.values()) or [Store.of_kind(name, DelayedMessage, using)]
    return list({store.using: store for store in reversed(stores)}.values())  # declared ones win


def panel(store: Store, group: str | None = None) -> Context | None:
    """The variables of controls.html. None if there can be no such group."""
    try:
        declared, overridden = overrides.declared(store, group), overrides.overridden(store, group)
    except DelayQueueError:
        return None
    labels = gettext("Concurrency"), gettext("Rate")
    return {
        "queue": store.queue.name,
        "group": group,
        "pause": pause_note(pauses.paused_until(store, group)),
        "limits": list(zip(Limits._fields, labels, declared, overridden, strict=True)),
    }


def of_groups(stores: Sequence[Store]) -> Context:
    """Some of the groups that have pauses or overrides, the paused ones first."""
    found: dict[tuple[Store, str], None] = {}
    for sort in (permits.PAUSE, permits.LIMITS):
        for same in grouped(stores, lambda store: store.using).values():
            found |= dict.fromkeys(_with_permits(same, sort))
    shown = list(found)[:SHOWN]
    held = {
        store: permits.of_groups(store, [group for _, group in same])
        for store, same in grouped(shown, lambda pair: pair[0]).items()
    }
    rows = [_row(store, group, held[store].get(group, [])) for store, group in shown]
    return {"rows": rows, "has_more": len(found) > SHOWN}


def _with_permits(stores: Sequence[Store], sort: str) -> list[tuple[Store, str]]:
    """A page of the groups that have a permit of this sort."""
    by_name = {store.queue.name: store for store in stores}
    rows = stores[0].related_table(GroupPermit).filter(permits.is_of_sort(sort))
    rows = rows.filter(queue__in=by_name, expiresAt__gt=clock.now_ms()).order_by("holder")
    found = sorted(rows.values_list("queue", "group")[: SHOWN + 1])
    return [(by_name[queue], group) for queue, group in found]


def _row(store: Store, group: str, held: Sequence[permits.Permit]) -> Context:
    return {
        "queue": store.queue.name,
        "name": group,
        "pause": pause_note(permits.paused_until(held)),
        "limits": list(zip(overrides.declared(store, group), permits.overrides(held), strict=True)),
    }


def has_groups(store: Store) -> bool:
    return scope.declared(store).groups is not None


def pause_note(until: int | None) -> str | None:
    if until is None:
        return None
    if until == pauses.FOR_GOOD:
        return gettext("Paused until it is resumed.")
    return gettext("Paused until %s.") % _moment(clock.to_datetime(until))


def _moment(moment: datetime) -> str:
    return f"{display.local(moment):%Y-%m-%d %H:%M:%S %Z}".strip()


def act(pages: Pages, request: HttpRequest, action: str) -> None:
    """Pause, resume or limit the queue or group that the form names, and log who did."""
    name, group, overview = request.POST.get("queue", ""), request.POST.get("group"), Overview()
    if action not in ACTIONS or name not in overview.names:
        pages.message_user(request, gettext("There is no such queue or action."), messages.ERROR)
        return
    subject = f"“{name}”"
    if group is not None:
        subject = gettext("The group “%(group)s” of “%(name)s”") % {"group": group, "name": name}
    do = {"pause": _pause, "resume": _resume, "limits": _set_limits}[action]
    stores = stores_of(overview, name)
    try:
        if action == "limits":
            _require_as_shown(stores[0], group, request.POST)
        notes = [do(store, group, request.POST) for store in stores]
    except DelayQueueError as error:
        pages.message_user(request, gettext("Nothing was done: %s") % error, messages.ERROR)
        return
    done = notes[0].replace("{}", subject, 1)
    pages.write_log(request, name, done)
    pages.message_user(request, done, messages.SUCCESS)


def _edited(form: QueryDict) -> dict[str, str]:
    """The limits that the user has typed over. An old page leaves the others as they now are."""
    typed = {name: form.get(name, "").strip() for name in Limits._fields}
    return {name: text for name, text in typed.items() if text != form.get(f"shown_{name}", "")}


def _require_as_shown(store: Store, group: str | None, form: QueryDict) -> None:
    """Refuse to replace an override that the user has not seen."""
    overridden = overrides.overridden(store, group)._asdict()
    for name in _edited(form):
        if str(overridden[name] or "") != form.get(f"shown_{name}", ""):
            text = gettext("The %(limit)s has been changed to %(now)s since this page was opened.")
            now = overridden[name] or gettext("the declared one")
            raise InvalidArgument(text % {"limit": name, "now": now})


# Each of these returns what it has done, with {} in place of the queue or group.


def _pause(store: Store, group: str | None, form: QueryDict) -> str:
    duration = None
    typed = form.get("duration", "").strip()
    if typed and not (duration := clock.seconds_in(typed)):
        raise InvalidArgument(gettext("Give a length of time such as 10m or 2h, or none."))
    pauses.pause(store, group, duration)
    if (until := pauses.paused_until(store, group)) in (None, pauses.FOR_GOOD):
        return gettext("{} is paused. Running messages finish, and no others start.")
    return gettext("{} is paused until %s.") % _moment(clock.to_datetime(until or 0))


def _resume(store: Store, group: str | None, form: QueryDict) -> str:
    pauses.resume(store, group)
    return gettext("{} was resumed.")


def _set_limits(store: Store, group: str | None, form: QueryDict) -> str:
    changes: dict[str, object] = {
        name: int(text)
        if name == "concurrency" and text.isdecimal() and len(text) < 20
        else text or None
        for name, text in _edited(form).items()
    }
    if not changes:
        raise InvalidArgument(gettext("No limit was changed."))
    before = overrides.in_force(store, group)._asdict()
    overrides.set_limits(store, group, changes)
    after, none = overrides.in_force(store, group)._asdict(), gettext("none")
    notes = [f"{name} {before[name] or none} → {after[name] or none}" for name in changes]
    return gettext("{} has new limits: %s.") % ", ".join(notes)
