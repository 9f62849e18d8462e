"""Revocations of the tasks that no key can find: those yet to be sent, and those with a stamp.

A worker looks for them as it claims a task that may have one, so they outlast its memory.
"""

import hashlib
import math
import re
import time
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from celery import current_task
from celery.utils.functional import maybe_list
from celery.worker.state import REVOKE_EXPIRES

from ..core import clock, conf
from ..lifecycle import bulk, holds
from ..lifecycle.lease import Lease
from ..models.celery import CeleryRevocation

AFTER_A_REVOKE = "after_a_revoke"
"""Set on a task that was sent just after a revocation, and could overtake the command."""
BEGAN_AT = "delayqueue_began_at"
"""The property that says when a stamped task, or the first of its canvas, was sent."""

_stored_at = -math.inf
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}/")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def store(using: str, task_ids: Iterable[str], stamps: Mapping[str, Any]) -> None:
    global _stored_at
    now, _stored_at = clock.now_ms(), time.monotonic()
    rows = [CeleryRevocation(subject=each, revokedAt=now) for each in _subjects(task_ids, stamps)]
    CeleryRevocation.objects.using(using).bulk_create(rows, batch_size=400)


def annotate(task: dict[str, Any]) -> None:
    """Add to a task that is being sent what a worker needs to tell whether it is revoked."""
    if time.monotonic() < _stored_at + 5 * conf.options().POLL_INTERVAL:
        task[AFTER_A_REVOKE] = True
    if task["headers"].get("stamps"):
        parent = (current_task and current_task.request.properties) or {}
        task["properties"].setdefault(BEGAN_AT, parent.get(BEGAN_AT) or clock.now_ms())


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
    latest = {each.subject: clock.to_ms(each.revokedAt) for each in found.order_by("revokedAt")}

    def is_revoked(lease: Lease) -> bool:
        """Later tasks may share a stamp, or an id of the project's choosing, but never a UUID."""
        by_id, *by_stamp = [latest.get(each, -1) for each in subjects[lease]]
        id_since = 0 if _UUID.match(lease.key) else lease.row.createdAt - 1000 * REVOKE_EXPIRES
        began_at = lease.payload["properties"].get(BEGAN_AT, lease.row.createdAt)
        return bool(by_id >= id_since or max(by_stamp, default=-1) >= began_at)

    if revoked := list(filter(is_revoked, subjects)):
        queue = revoked[0].store
        bulk.act_on_keys(queue, [lease.key for lease in revoked], None, holds.cancel)
        headers = queue.table.read(queue.kind, revoked, "headers")
        for lease in revoked:
            lease.row = lease.row._replace(headers=headers.get(lease.id))


def _subjects(task_ids: Iterable[str], stamps: Mapping[str, Any]) -> list[str]:
    pairs = [(name, str(value)) for name in stamps for value in maybe_list(stamps[name]) or ()]
    return [digest(str(task_id)) for task_id in task_ids] + [digest(*pair) for pair in pairs]
