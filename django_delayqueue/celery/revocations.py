"""Revocations of the tasks that no key can find: those yet to be sent, and those with a stamp.

A worker looks for them as it claims a task that may have one, so they outlast its memory.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker.state import REVOKE_EXPIRES

from ..core import clock
from ..lifecycle import bulk, holds
from ..lifecycle.lease import Lease
from ..models.celery import CeleryRevocation

KEPT_MS = 366 * 86_400_000

AFTER_A_REVOKE = "after_a_revoke"
"""Set on the tasks of a process that has revoked some, since it may do that before it sends."""

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}/")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def store(using: str, task_ids: Iterable[str], stamps: Mapping[str, Any]) -> None:
    now = clock.now_ms()
    rows = [CeleryRevocation(subject=each, revokedAt=now) for each in _subjects(task_ids, stamps)]
    CeleryRevocation.objects.using(using).bulk_create(rows, batch_size=400)


def prune(using: str) -> None:
    CeleryRevocation.objects.using(using).filter(revokedAt__lt=clock.after(-KEPT_MS)).delete()


def subjects_of(lease: Lease, task_id: str | None) -> list[str]:
    """What could revoke a claimed task, with its id first. A plain `delay()` needs no look."""
    if task_id is None or lease.row.headers is not None:
        return []  # a row that Retry in the admin has sent again still has its old mark
    headers = lease.payload["headers"]
    is_derived = "task" not in headers or headers.get("parent_id") or headers.get("retries")
    if not (is_derived or headers.get("stamps") or AFTER_A_REVOKE in lease.payload):
        return []
    return _subjects([task_id], headers.get("stamps") or {})


def apply(using: str, subjects: Mapping[Lease, list[str]]) -> None:
    """Mark those of one claim's tasks that are revoked."""
    found = CeleryRevocation.objects.using(using).filter(subject__in=set(chain(*subjects.values())))
    latest = dict(found.order_by("revokedAt").values_list("subject", "revokedAt"))

    def is_revoked(lease: Lease) -> bool:
        """Later tasks may share a stamp, or an id of the project's choosing, but never a UUID."""
        if subjects[lease][0] in latest and _UUID.match(lease.key):
            return True
        since = lease.row.createdAt - 1000 * REVOKE_EXPIRES
        return any(clock.to_ms(latest[each]) > since for each in latest.keys() & subjects[lease])

    if revoked := list(filter(is_revoked, subjects)):
        queue = revoked[0].store
        bulk.act_on_keys(queue, [lease.key for lease in revoked], None, holds.cancel)
        headers = queue.table.read(queue.kind, revoked, "headers")
        for lease in revoked:
            lease.row = lease.row._replace(headers=headers.get(lease.id))


def _subjects(task_ids: Iterable[str], stamps: Mapping[str, Any]) -> list[str]:
    pairs = [(name, str(value)) for name in stamps for value in maybe_list(stamps[name]) or ()]
    return [digest(str(task_id)) for task_id in task_ids] + [digest(*pair) for pair in pairs]
