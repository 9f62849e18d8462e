"""Assertions about what is waiting in a queue."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from difflib import get_close_matches
from typing import Any
from unittest.mock import ANY

from .. import serializers
from ..core import registry
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..queues import Queue

__unittest = __tracebackhide__ = True  # both runners then report a failure at the test's own line

# A failure lists this many messages.
SHOWN = 10


@dataclass(frozen=True)
class Waiting:
    """A message that has been offered and has not finished."""

    payload: Any
    key: str
    at: datetime
    """The time it was offered for."""
    priority: int
    headers: dict[str, Any]
    group: str | None = None


def offered(queue: Queue[Any] | str) -> list[Waiting]:
    """Return the queue's unfinished messages, due or not, in the order that they were offered."""
    # A name covers the tasks that wait under it too.
    queues = [Queue.named(queue), *[each for each in registry.served() if each.name == queue]]
    stores = {each.kind: Store.of(each).require_keys() for each in queues}.values()
    rows = [(row, store) for store in stores for row in store.messages]
    return [
        Waiting(
            serializers.decode(store.spec.serializer, row.payload),
            row.pKey,
            row.scheduledAtInitially,
            row.priority,
            row.headers or {},
            row.group,
        )
        for row, store in sorted(rows, key=lambda pair: pair[0].pk)
    ]


def assert_offered(
    queue: Queue[Any] | str, payload: object = ANY, *, count: int | None = None, **expected: Any
) -> list[Waiting]:
    """Assert that some messages match, or exactly `count`, and return them.

    The keywords are the fields of `Waiting`, and values may hold `unittest.mock.ANY`.
    """
    known = [field.name for field in fields(Waiting)]
    if unknown := expected.keys() - known:
        raise InvalidArgument(f"Cannot match on {min(unknown)!r}. Use {', '.join(known)}.")
    if isinstance(at := expected.get("at"), datetime):
        expected["at"] = at.replace(microsecond=at.microsecond // 1000 * 1000)  # as it is stored
    if payload is not ANY:
        expected["payload"] = payload
    waiting = offered(queue)
    if count == 0 and not waiting and isinstance(queue, str):
        _question_spelling(queue)
    found = [
        message
        for message in waiting
        if all(
            _as_stored(expected[name]) == _as_stored(getattr(message, name)) for name in expected
        )
    ]
    _expect(found, count, f"in {Queue.named(queue).name!r} to match {expected}", waiting)
    return found


def assert_not_offered(queue: Queue[Any] | str, payload: object = ANY, **expected: Any) -> None:
    """Assert that no message matches. The arguments are those of `assert_offered`."""
    assert_offered(queue, payload, count=0, **expected)


def assert_enqueued(task: Any, /, *args: object, **kwargs: object) -> list[Any]:
    """Assert that a django.tasks task is waiting with these arguments, and return its results."""
    waiting, expected = enqueued(task), _as_arguments([args, kwargs])
    found = [each for each in waiting if expected == [each.args, each.kwargs]]
    what = f"of {task.module_path} with {(list(args), kwargs)}"
    _expect(found, None, what, [(each.args, each.kwargs) for each in waiting])
    return found


def enqueued(task: Any) -> list[Any]:
    """Return a TaskResult for each unfinished run of a task, in the order of their enqueuing."""
    from ..task_backend import DelayQueueBackend, queues, results  # the framework is optional

    if not isinstance(task.get_backend(), DelayQueueBackend):
        raise InvalidArgument(f"The backend of {task.module_path} is not a DelayQueueBackend.")
    stores = [Store.of(queue) for queue in queues.of_backend(task.backend)]
    rows = sorted((row for store in stores for row in store.messages), key=lambda row: row.pk)
    waiting = [results.of_row(row, task.backend) for row in rows]
    return [each for each in waiting if each.task.module_path == task.module_path]


def _question_spelling(name: str) -> None:
    """Complain of a name that is not declared, since a misspelt queue is always empty.

    Unless it resembles one that is, this only warns: a producer need not declare its queues.
    """
    declared = {queue.name for queue in registry.kinds.values()}
    if name in declared:
        return
    problem = f"No queue named {name!r} is declared, so this assertion may prove nothing."
    advice = f"If the name is right, pass Queue({name!r})."
    if similar := get_close_matches(name.lower(), declared, n=1, cutoff=0.8):
        raise InvalidArgument(f"{problem} Did you mean {similar[0]!r}? {advice}")
    warnings.warn(f"{problem} {advice}", stacklevel=2)


def _as_arguments(value: object) -> object:
    """Convert a value as the Tasks framework would, but leave what it refuses, such as ANY."""
    from ..task_backend.frameworks import normalize_json

    if isinstance(value, Mapping):
        return {_as_arguments(name): _as_arguments(item) for name, item in value.items()}
    if isinstance(value, str | bytes):
        return normalize_json(value)
    return list(map(_as_arguments, value)) if isinstance(value, Sequence) else value


def _as_stored(value: object) -> object:
    """Turn tuples into lists, as JSON does."""
    if isinstance(value, dict):
        return {name: _as_stored(item) for name, item in value.items()}
    return list(map(_as_stored, value)) if isinstance(value, list | tuple) else value


def _expect(
    found: Sequence[object], count: int | None, what: str, waiting: Sequence[object]
) -> None:
    if bool(found) if count is None else len(found) == count:
        return
    lines = [
        f"Expected {'1 or more' if count is None else count} {what}, and found {len(found)} "
        f"among the {len(waiting)} waiting.",
        *[f"  {each}" for each in (found or waiting)[:SHOWN]],
    ]
    raise AssertionError("\n".join(lines))
