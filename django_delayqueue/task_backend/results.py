"""A message, or its row in either table, as the framework's TaskResult."""

import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any, Literal, SupportsIndex

from django.db.models import Q
from django.utils.http import urlsafe_base64_decode, urlsafe_base64_encode

from .. import _compat, serializers
from ..core import clock, validation
from ..db import app_models
from ..db.store import Store
from ..exceptions import InvalidArgument, InvalidPayload
from ..steps.gathers import gather_id_of
from . import frameworks, replaced_calls
from .calls import Call, CallSerializer, TaskCancelled, TaskNotFound
from .definitions import DelayQueueTask, OptionsMixin, changed
from .frameworks import AnyResult, AnyTask, Framework

# JOINED Result ids. Each leads to its message's row, is under 64 characters, and gives away no
# JOINED other.  | Call      | Its message's key          | Its id
# JOINED | |-----------|----------------------------|--------------------------------------------
# JOINED ----| | Plain     | made up, and partly random | the key
# JOINED | | Keyed     | a hash of its path and key | the key and a random part, kept in a header
# JOINED | | A child   | its gather and its index   | the key and its hash with a header's secret
# JOINED | | Scheduled | its schedule and its time  | both ends of the key, and a hash of the
# JOINED whole  |

HEADER, SEED_HEADER = "result_id", "result_seed"
"""In the order to search them, so that a task that finishes in between is not missed."""

_HEAD_BYTES = 21
_keyed_id = re.compile(r"[0-9a-f]{40}\.[0-9a-f]{16}").fullmatch
_tick_key = re.compile(r"(?s)(.+/)[^/]+/\d{8,}(-[0-9a-f]{8})?").fullmatch
_tick_id = re.compile(r"([\w-]{3,28})\.([0-9a-f]{8})[0-9a-f]{24}", re.ASCII).fullmatch


def key_of(call: Call) -> str:
    """The message's key for a call that has a key of its own."""
    return _hash(f"{call.path}\0{call['key']}")[:40]


def keyed_headers(key: str) -> dict[str, str]:
    """Make up an id for one call, since the key can be guessed and will be used again."""
    return {HEADER: f"{key}.{secrets.token_hex(8)}"}


def child_headers() -> dict[str, str]:
    """A child has no key yet, and one `child()` may be gathered many times, so it gets a secret."""
    return {SEED_HEADER: secrets.token_hex(16)}


def id_of(key: str, headers: Any) -> str:
    own = _own_headers(headers)
    if HEADER in own:
        return str(own[HEADER])
    if SEED_HEADER in own:
        return f"{key}.{_hash(f'{own[SEED_HEADER]}{key}')[:16]}"
    if tick := _tick_key(key):
        head = tick[1].encode()[:_HEAD_BYTES]
        return f"{urlsafe_base64_encode(head)}.{key[-8:]}{_hash(key)[:24]}"
    return key


def of_run(key: str, headers: Any) -> Q:
    """The filter for the rows of the call that has this key and these headers."""
    if own := _own_headers(headers):
        return Q(pKey=key, **{f"headers__{name}": value for name, value in own.items()})
    has_own_id = Q(headers__has_any_keys=[HEADER, SEED_HEADER])
    return Q(pKey=key) & (Q(headers__isnull=True) | ~has_own_id)


def matching(stores: Sequence[Store], result_id: object) -> Q:
    """The filter for the rows of the call that has this id, which may be anything at all."""
    try:
        id = validation.key(result_id)
    except InvalidArgument:
        return Q(pk__in=[])
    key = id.rpartition(".")[0]
    if _keyed_id(id):
        return of_run(key, {HEADER: id}) | of_run(id, None)
    if gather_id_of(key):
        return _search(stores, id, Q(pKey=key))
    if (tick := _tick_id(id)) and (ticks := _ticks_like(*tick.groups())):
        return _search(stores, id, ticks)
    return of_run(id, None)


def _ticks_like(encoded_head: str, tail: str) -> Q | None:
    """A range of the index on keys: the ticks of the schedules whose names begin alike."""
    try:  # the head may end in the middle of a character
        start = urlsafe_base64_decode(encoded_head).decode(errors="ignore")
    except ValueError:
        return None
    # A shorter start, which no real id has, could cover the whole table.
    if "\0" in start or not (start.endswith("/") or len(start.encode()) > _HEAD_BYTES - 4):
        return None
    return Q(pKey__gte=start, pKey__lt=start + "\U0010ffff", pKey__endswith=tail)


def _search(stores: Sequence[Store], id: str, candidates: Q) -> Q:
    """For an id that holds a hash, which SQL cannot check."""
    store, kinds = stores[0], [each.kind for each in stores]
    for table in (app_models.DelayedMessage, app_models.ArchivedMessage):
        rows = table.objects.using(store.using).filter(candidates, pKind__in=kinds).order_by()
        found: list[Any] = store.run(partial(list, rows.values_list("pKey", "headers")))
        for key, headers in found:
            if secrets.compare_digest(id_of(key, headers).encode(), id.encode()):
                return of_run(key, headers)
    return of_run(id, None)


def _own_headers(headers: Any) -> dict[str, Any]:
    given = headers if isinstance(headers, dict) else {}
    return {name: given[name] for name in (HEADER, SEED_HEADER) if name in given}


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


UNKNOWN = "unknown"

Status = Literal["READY", "RUNNING", "SUCCESSFUL", "FAILED"]


def find(stores: Sequence[Store], which: Q) -> Any:
    """The live row, or else the newest finished one. The stores share a table."""
    store, kinds = stores[0], [each.kind for each in stores]
    for table in (app_models.DelayedMessage, app_models.ArchivedMessage):
        rows = table.objects.using(store.using).filter(which, pKind__in=kinds)
        # Not ordered in SQL, or a planner may walk the primary key in search of the first match.
        found: list[Any] = store.run(partial(list, rows))
        if found:
            return max(found, key=attrgetter("pk"))
    return None


def build(task: AnyTask, id: str, call: Call, status: Status, **known: Any) -> AnyResult:
    framework = frameworks.of(task)
    blank = dict.fromkeys(("enqueued_at", "started_at", "last_attempted_at", "finished_at"))
    return framework.TaskResult(
        task=task,
        id=id,
        status=framework.Status[status],
        args=call.args,
        kwargs=call.kwargs,
        backend=task.backend,
        **{**blank, "errors": [], "worker_ids": [], **known},
    )


def signals_of(result: AnyResult) -> ModuleType:
    return frameworks.of(result.task).signals


def mark_successful(result: AnyResult, value: Any) -> None:
    """In place, as Django's own backends do, although a TaskResult is frozen."""
    object.__setattr__(result, "status", frameworks.of(result.task).Status.SUCCESSFUL)
    object.__setattr__(result, "finished_at", clock.now())
    _compat.set_return_value(result, value)


def as_enqueued(task: AnyTask, call: Call, backend: str, queue_name: str, priority: int) -> AnyTask:
    """The declared task, with what `using()` had changed."""
    changes = {"backend": backend, "queue_name": queue_name, "priority": priority, **call.changes}
    if all(getattr(task, name, None) == value for name, value in changes.items()):
        return task
    return changed(task, changes)


def call_of(row: Any) -> Call:
    try:
        call: Call = serializers.decode(CallSerializer(), row.payload)
    except InvalidPayload:
        return Call(task=UNKNOWN, args=[], kwargs={})
    return call


def of_row(row: Any, backend: str, asking: Framework = frameworks.DEFAULT) -> AnyResult:
    """In the framework of its task, or in the one that is `asking` if the task's code is gone."""
    call, is_running = call_of(row), replaced_calls.is_still_running(row)
    declared = call.declared_or_none() or _missing_task(asking.package, call.path, backend, {})
    task = as_enqueued(declared, call, backend, row.queue_name, row.priority)
    failures, outcome = _failures(row), None if is_running else getattr(row, "outcome", None)
    attempted = (getattr(row, "startedAt", None) or row.lastAttemptAt) if row.attemptCount else None
    # Before version 0.3, only the time at which an attempt failed was recorded.
    first = [clock.to_datetime(each.get("started") or each["at"]) for each in failures[:1]]
    result = build(
        task,
        id_of(row.pKey, row.headers),
        call,
        "RUNNING" if is_running else _status(row, outcome),
        enqueued_at=row.createdAt,
        started_at=attempted and min([attempted, *first]),
        last_attempted_at=attempted,
        finished_at=row.finishedAt if outcome else None,
        errors=[
            frameworks.of(task).TaskError(exception_class_path=path, traceback=text)
            for path, text in _errors(row, failures, outcome)
        ],
        worker_ids=_workers(row),
    )
    _compat.set_return_value(result, getattr(row, "result", None))
    return result


def _status(row: Any, outcome: str | None) -> Status:
    if outcome is not None:
        return "SUCCESSFUL" if outcome == "succeeded" else "FAILED"
    return "RUNNING" if row.is_running else "READY"


def _failures(row: Any) -> list[Mapping[str, Any]]:
    return [entry for entry in row.trail or [] if entry["event"] == "failed"]


def _errors(
    row: Any, failures: list[Mapping[str, Any]], outcome: str | None
) -> list[tuple[str, str]]:
    """The path of each exception's class, and its traceback."""
    found = [(entry["error"], entry["traceback"]) for entry in failures]
    if found and row.lastError:  # the trail's copy is cut short
        found[-1] = (found[-1][0], row.lastError)
    if outcome in ("cancelled", "expired"):
        path = f"{TaskCancelled.__module__}.{TaskCancelled.__name__}"
        what = "replaced by a later call with its key" if replaced_calls.entry_of(row) else outcome
        found.append((path, f"{path}: The task was {what} before it finished.\n"))
    return found


def _workers(row: Any) -> list[str]:
    """One for each attempt, since that is how the framework counts them."""
    known = {entry.get("attempt"): entry["owner"] for entry in row.trail or [] if "owner" in entry}
    known.setdefault(row.attemptCount, row.lockOwner)
    return [known.get(attempt) or UNKNOWN for attempt in range(1, row.attemptCount + 1)]


@dataclass(frozen=True, kw_only=True)
class _MissingMixin(OptionsMixin[..., Any]):
    __slots__ = ()

    path: str

    def __post_init__(self) -> None:
        pass

    @property
    def module_path(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        options = {each.name: getattr(self, each.name) for each in fields(self)}
        return _missing_task, (frameworks.of(self).package, self.path, self.backend, options)


@dataclass(frozen=True, slots=True, kw_only=True)
class _MissingTask(_MissingMixin, DelayQueueTask[..., Any]):
    """Stands in for code that is gone, so that its result can still be read."""


def _missing_task(package: str, path: str, backend: str, options: Mapping[str, Any]) -> AnyTask:
    framework = frameworks.in_use().get(package, frameworks.DEFAULT)
    task = frameworks.version_for(framework, _MissingTask)(
        path=path, func=_missing, priority=0, backend=backend, queue_name="", run_after=None
    )
    return changed(task, options)


def _missing(*args: Any, **kwargs: Any) -> None:
    raise TaskNotFound("The code of this task is gone.")
