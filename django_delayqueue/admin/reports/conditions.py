"""A queue's condition in people's words: a badge, and what to do about it."""

from collections.abc import Iterator
from dataclasses import dataclass

from django.utils.text import capfirst
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ...core import kinds, registry
from ...core.kinds import serializer_name_of
from ...db.store import Store
from ...status import inventory
from ...status.overview import Condition, Finding, QueueStatus
from .. import display
from ..display import rate, short_span, whole

# Each with the state whose colour it takes.
LABELS = {
    Finding.NO_WORKER: (_("no worker"), "failed"),
    Finding.STALLED: (_("worker stalled"), "failed"),
    Finding.FALLING_BEHIND: (_("falling behind"), "failed"),
    Finding.FAILING: (_("failing"), "failed"),
    Finding.BEHIND: (_("behind"), "retrying"),
    Finding.UNDECLARED: (_("no worker"), "retrying"),
    Finding.PAUSED: (_("paused"), "paused"),
    Finding.CATCHING_UP: (_("catching up"), "scheduled"),
    Finding.POLLED: (_("polled"), "paused"),
    Finding.KEEPING_UP: (_("keeping up"), "succeeded"),
}


@dataclass(frozen=True)
class Remark:
    """One finding about a queue, as the pages show it."""

    finding: Finding
    badge: str
    brief: str = ""
    """A few words, for the queue's row in the overview."""
    advice: str = ""
    """Whole sentences, for its own page."""


def remarks(condition: Condition, queue: QueueStatus) -> list[Remark]:
    """What to say about a queue, worst first."""
    return [
        Remark(finding, _badge(finding, queue), *_explain(finding, condition))
        for finding in condition.findings
    ]


def _badge(finding: Finding, queue: QueueStatus) -> str:
    if finding is Finding.STOPPED_GROUPS:
        count = queue.stopped_groups
        text = ngettext("%s stopped group", "%s stopped groups", count.value)
    elif finding is Finding.DEAD_LETTERS:
        count = queue.dead
        text = ngettext("%s dead letter", "%s dead letters", count.value)
    else:
        label, colour = LABELS[finding]
        return display.badge(colour, label)
    return display.badge("failed", text % display.number(count))


def _explain(finding: Finding, condition: Condition) -> tuple[str, str]:
    """The brief text and the advice for a finding."""
    recent, activity = condition.recent, condition.recent.activity
    facts = {
        "change": rate(abs(recent.growth_per_minute)),
        "drain": short_span(recent.time_to_drain.total_seconds()) if recent.time_to_drain else "",
        "failures": whole(activity.failures),
        "attempts": whole(activity.went_out),
    }
    match finding:
        case Finding.NO_WORKER:
            reasons = [_why_unserved(store, condition) for store in condition.unserved]
            return "", " ".join(dict.fromkeys(reasons))
        case Finding.UNDECLARED:
            return gettext("not declared"), _why_unserved(condition.unserved[0], condition)
        case Finding.STALLED:
            return "", " ".join(_stalls(condition))
        case Finding.FALLING_BEHIND:
            brief = gettext("+%(change)s a minute")
            advice = gettext("The backlog has been growing by %(change)s a minute.")
        case Finding.CATCHING_UP:
            brief = gettext("drains in about %(drain)s")
            advice = gettext(
                "The backlog has been shrinking by %(change)s a minute. At that pace it drains in "
                "about %(drain)s."
            )
        case Finding.BEHIND if recent.is_watched and recent.backlog and not activity.went_out:
            brief = gettext("nothing goes out")
            advice = gettext("Messages are waiting, and none has finished lately.")
        case Finding.BEHIND:
            brief = ""
            advice = gettext("Messages are waiting, and the backlog has not been seen to shrink.")
        case Finding.FAILING:
            brief = gettext("%(failures)s of %(attempts)s attempts")
            advice = gettext("%(failures)s of the last %(attempts)s attempts failed.")
        case Finding.STOPPED_GROUPS:
            return "", gettext("A dead letter stops its group until it is retried or skipped.")
        case Finding.DEAD_LETTERS:
            return "", gettext("A dead letter stays until it is retried or discarded.")
        case Finding.PAUSED:
            return "", gettext("No message starts until the queue is resumed.")
        case Finding.POLLED if condition.where.is_polled:
            return "", gettext("It has no handler: people or your own code take its messages.")
        case Finding.POLLED:
            return "", gettext("People or your own code take the messages that its handler leaves.")
        case Finding.KEEPING_UP:
            return "", gettext("No message is late now.")
    return brief % facts, advice % facts


def _stalls(condition: Condition) -> Iterator[str]:
    for worker, why in condition.where.stalls.items():
        yield gettext("The worker %(worker)s %(why)s.") % {"worker": worker, "why": why}


def _why_unserved(store: Store, condition: Condition) -> str:
    is_expected = (store.kind, store.using) in condition.where.once_served
    if not inventory.is_in_declared_table(store):
        text = gettext("Some messages were left in the table “%s”, which it no longer uses.")
        return text % str(capfirst(store.model._meta.verbose_name_plural))
    if kinds.is_celery(store.kind):
        return gettext("No live Celery worker consumes its tasks. Start one with celery worker.")
    if store.kind in registry.kinds or is_expected:
        return gettext("No live worker serves it. Start one with manage.py run_delayqueue_worker.")
    if kinds.is_task(store.kind):
        return gettext("Some of its tasks are for a backend that no live worker serves.")
    if store.queue.name in registry.declared:
        text = gettext("Some messages are in the format “%s”, which no live worker reads.")
        return text % serializer_name_of(store.kind)
    return gettext(
        "This project does not declare it. Unless another program polls for its messages, "
        "declare it with a handler in a queues.py, and start a worker."
    )


def headline(conditions: list[Condition]) -> str:
    """The sentence above the overview, which says how many queues need attention."""
    troubled = sum(condition.findings[0].needs_attention for condition in conditions)
    if not troubled:
        return gettext("No queue needs attention.")
    text = ngettext("%s queue needs attention.", "%s queues need attention.", troubled)
    return text % whole(troubled)
