"""Checks on schedules."""

from collections.abc import Iterator
from typing import Any

from django.core.checks import CheckMessage, Error, register

from ..core import registry
from ..models import AbstractDelayedMessage, DelayedMessage
from ..schedules import Schedule, declaring


@register()
def check_schedules(**kwargs: Any) -> list[CheckMessage]:
    known = [schedule for queue in registry.kinds.values() for schedule in queue.schedules]
    found: list[CheckMessage] = []
    placed = []
    for schedule in dict.fromkeys([*declaring.from_startup, *known]):
        misplaced = list(_check_place(schedule))
        found += misplaced
        placed += [] if misplaced else [schedule]
    hint = "Correct the declaration. Within a queue, each schedule needs a name of its own."
    return found + [Error(text, hint, id="delayqueue.E020") for text in declaring.problems(placed)]


def _check_place(schedule: Schedule) -> Iterator[CheckMessage]:
    queue = schedule.queue
    if registry.kinds.get(queue.kind) is not queue:
        yield Error(
            f"The {schedule} is on a Queue that another of the same name has displaced.",
            hint="Declare the queue once, and import it where the schedule is declared.",
            id="delayqueue.E021",
        )
    try:
        has_keys = issubclass(queue.spec.own_model or DelayedMessage, AbstractDelayedMessage)
    except (LookupError, TypeError, ValueError):
        has_keys = False
    if not has_keys:
        yield Error(
            f"The {schedule} needs a table of messages to install its ticks in.",
            hint="Move it to a queue whose `model` is unset, or is an AbstractDelayedMessage.",
            id="delayqueue.E022",
        )
