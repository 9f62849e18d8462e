"""A kind is a queue's name and its serializer's, as `pKind` holds them: `reminders|json`."""

import re

SEPARATOR = "|"

WAYS = PLAIN, ASYNC, EXACTLY_ONCE = "task", "task-async", "task-exactly-once"
"""The serializer names that mark a kind as a task's. Here they need no Tasks framework."""

# A UUID, a number, or a long word with a digit in it.
_ID = re.compile(
    r"(?<![a-z0-9])([a-f0-9]{8}(-[a-f0-9]{4}){3}-[a-f0-9]{12}|\d+|(?=[a-z]*\d)[a-z0-9]{8,})"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)


def kind_of(queue_name: str, serializer_name: str) -> str:
    return queue_name + SEPARATOR + serializer_name


def queue_name_of(kind: str) -> str:
    return kind.partition(SEPARATOR)[0]


def serializer_name_of(kind: str) -> str:
    return kind.partition(SEPARATOR)[2]


def bounds_of(queue_name: str) -> tuple[str, str]:
    """Two strings between which sort all kinds of this name, and no others."""
    return queue_name + SEPARATOR, queue_name + chr(ord(SEPARATOR) + 1)


def template_of(name: str) -> str:
    """Replace the ids in a name that was made on demand: `answers/7` becomes `answers/{id}`."""
    return _ID.sub("{id}", name)


def serializer_name(way: str, backend_alias: str) -> str:
    """The serializer name for one backend's tasks that are run in one of the `WAYS`."""
    return way if backend_alias == "default" else f"{way}@{backend_alias}"


def way_of(kind: str) -> str:
    """Which of the `WAYS` a task's kind is run in."""
    return serializer_name_of(kind).partition("@")[0]


def is_task(kind: str) -> bool:
    return way_of(kind) in WAYS


CELERY = "celery"
"""The serializer name of the messages that Celery sends."""


def is_celery(kind: str) -> bool:
    return serializer_name_of(kind) == CELERY
