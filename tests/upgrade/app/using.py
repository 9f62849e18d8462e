"""Goes on from where `filling` stopped."""

from decimal import Decimal
from pathlib import Path

from django_delayqueue import Queue, cron
from django_delayqueue.models import WorkerRecord
from tests.support.waiting import TIMEOUT, wait_until
from tests.task_backend.framework import default_task_backend

from . import tasks
from .filling import BLOB, HEADERS, PAYLOAD, RENT, finished, notes, offer
from .queues import blobs, invoices, jobs, once_a_day, one_at_a_time, paused, shipments

RESULT = {"got": PAYLOAD, "headers": HEADERS}


def same(found, expected):
    assert found == expected, f"{found!r} is not {expected!r}"


def names(rows, column="pKey"):
    return set(rows.values_list(column, flat=True))


def task_result(name):
    return default_task_backend.get_result(notes()[name])


def with_no_worker():
    for queue in (jobs, shipments):
        read_messages(queue)
        same(queue.ack(notes()[queue.name], result="by hand"), 1)
        same(queue.history.failed().requeue(), 1)
        same(queue.messages.held().unhold(), 1)
        same(offer(queue, "due", can_update=False).outcome, "ignored")
        same(offer(queue, "scheduled").outcome, "updated")
        same(offer(queue, "new").outcome, "created")
        same(queue.messages.retrying().reschedule(delay=0), 1)
    requeued = shipments.read("dead")
    same((requeued.order.email, requeued.weight), ("customer@example.com", Decimal("1.25")))
    same(blobs.poll().payload, BLOB)
    same(["jobs" in worker.queues for worker in WorkerRecord.objects.all()], [True])
    use_invoices()
    use_limits()
    use_schedules()
    read_tasks()
    Path("mended").touch()


def read_messages(queue):
    same(names(queue.messages.due()), {"due", "lapsed", "expiring", "late"})
    for state in ("scheduled", "running", "retrying", "held"):
        same(names(getattr(queue.messages, state)()), {state})
    same(names(queue.messages.owned_by("clerk")), {"running"})
    same(queue.messages.filter(payload__json__text=PAYLOAD["text"]).count(), 8)
    same(queue.progress("running"), (1, 3))
    same(queue.result("succeeded").value, RESULT)
    assert "No such address" in queue.result("dead").error
    for outcome in ("cancelled", "expired"):
        same(queue.result(outcome).outcome, outcome)


def use_invoices():
    rows = invoices.messages
    same(names(rows.due(), "name"), {"due", "lapsed", "late"})
    for state in ("scheduled", "running", "retrying", "succeeded"):
        same(names(getattr(rows, state)(), "name"), {state})
    same(invoices.ack(notes()["invoices"]), 1)
    same(rows.filter(name__in=["dead", "retrying", "scheduled"]).schedule(), 3)


def use_limits():
    assert paused.is_paused()
    for queue in (paused, one_at_a_time, once_a_day):
        same(queue.poll(), None)
    for queue in (one_at_a_time, once_a_day):
        same(queue.ack(notes()[queue.name]), 1)
    same(one_at_a_time.poll().key, "second")
    same(once_a_day.poll(), None)
    paused.resume()


def use_schedules():
    statuses = {each.name: each.status for each in cron.schedules("reports")}
    active = dict.fromkeys(["cron", "daily", "every", "generated"], "active")
    same(statuses, active | {"paused": "paused"})
    cron.refresh()
    same(cron.install_tick("rents", "flat", "v1", RENT), 0)
    same(Queue.named("rents").poll(), None)


def read_tasks():
    same(task_result("succeeded task").return_value, 2)
    [error] = task_result("failed task").errors
    same(error.exception_class, ZeroDivisionError)
    same(task_result("plain task").status, "READY")
    same(tasks.divide.using(key="k").enqueue(1, b=4).id, notes()["plain task"])


def beside_a_worker():
    for queue in (jobs, shipments):
        states = ("due", "lapsed", "expiring", "scheduled", "retrying", "held", "dead")
        for key in (*states, "late", "new"):
            same(queue.result(key, wait=TIMEOUT).value, RESULT)
        same(queue.result("running").value, "by hand")
        same(queue.result("lapsed").attempts, 2)
        same(queue.ack(notes()[f"stale {queue.name}"]), 0)
    same(jobs.result("by SQL", wait=TIMEOUT).value["got"], {"order": 7})
    same(paused.result("waiting", wait=TIMEOUT).value, RESULT)
    wait_until(lambda: invoices.messages.succeeded().count() == 8, what="the invoices")
    values = {"plain task": 0.25, "async task": "Hello, Zoë", "exactly-once task": 42}
    values["late task"] = "Hello, late"
    same({name: finished(task_result(name)).return_value for name in values}, values)
