"""Goes on from where `filling` stopped."""

import os
from pathlib import Path

from app.filling import finished, notes
from app.using import names, same, task_result

from django_delayqueue.models import ArchivedMessage, QueueMetric, StoredSchedule
from tests.support import records
from tests.support.waiting import TIMEOUT, wait_until
from tests.task_backend.framework import default_task_backend

from .filling import TIMED_WAITS, TOMORROW, WAITS, next_runs
from .queues import (
    baskets,
    children,
    customers,
    exports,
    flows,
    hooks,
    kept_prices,
    parcels,
    prices,
    timers,
    vouchers,
)


def recorded(name):
    found = records.read_records(Path(os.environ[records.VARIABLE]))
    return [each for each in found if name in each]


def delivered(group):
    return [each["payload"] for each in recorded("group") if each["group"] == group]


def with_no_worker():
    same(names(hooks.history.stopping(), "group"), {"retried", "skipped"})
    same(hooks.poll(), None)
    same(hooks.history.stopping().in_group("retried").requeue(), 1)

    same(exports.poll(), None)
    same(exports.ack(notes()["exports"]), 1)
    same(exports.poll().key, "blocked")

    same(names(vouchers.history.in_campaign("spring")), {"cancelled"})
    same(vouchers.messages.in_campaign("spring").unhold(), 1)
    due = dict(vouchers.messages.values_list("pKey", "scheduledAt"))
    same(due, {"waiting": TOMORROW, "held": TOMORROW})

    same(kept_prices.history.failed().requeue(), 0)
    same(prices.history.failed().requeue(), 1)
    same([message.payload for message in prices.poll_many(3)], [30])

    counted = QueueMetric.objects.filter(queue="children", period=0).get()
    same(counted.succeeded, notes()["children succeeded"])
    assert counted.succeeded
    assert counted.activity.run_time
    for schedule in StoredSchedule.objects.filter(enabled=True):
        for enabled in (False, True):  # so that its next run is worked out anew
            schedule.enabled = enabled
            schedule.save()
    same(next_runs(), notes()["next runs"])

    for queue in (flows, parcels):
        same(queue.history.failed().requeue(), 1)
        same(queue.messages.retrying().reschedule(delay=0), 1)
        same(queue.messages.filter(pKey="sleep until").reschedule(delay=0), 1)  # only a replay
        for key in ("event in time", "events", "front"):
            assert queue.send_event(key, "go", "yes")
    for key in names(children.messages):
        assert children.send_event(key, "go", "yes")
    assert default_task_backend.send_event(notes()["workflow task"], "go", "yes")


def beside_a_worker():
    first = {"did": "first", "é": [1.5, None]}
    line = {"front": "yes", "behind": None, "late": None}
    for queue, waits in [(flows, WAITS | line), (parcels, WAITS | line), (timers, TIMED_WAITS)]:
        for key, waited in waits.items():
            expected = {"first": first, "waited": waited, "tenant": "acme"}
            same(queue.result(key, wait=TIMEOUT).value, expected)
    effects = [each["effect"] for each in recorded("effect")]
    same(len(effects), len(set(effects)))
    for queue in (flows, parcels):
        order = [effects.index(f"{queue.name} {key} last") for key in line]
        same(order, sorted(order))
        asleep = queue.messages.filter(pKey="sleep until", scheduledAt=TOMORROW)
        wait_until(asleep.exists, what="the workflow to sleep on")
    same(finished(task_result("workflow task")).return_value, -3)

    wait_until(lambda: len(delivered("retried")) == 3, what="the group that was retried")
    same((delivered("retried"), delivered("skipped")), (["dead", "second", "third"], []))
    same(hooks.history.stopping().skip(), 1)
    wait_until(lambda: delivered("skipped") == ["second", "third"], what="the other group")
    same(wait_until(lambda: recorded("digest")), [{"digest": [0, 1, 2]}])
    for queue in (baskets, customers):
        same(queue.result("typed", wait=TIMEOUT).value, True)

    ticks = wait_until(lambda: recorded("tick"), what="a stored schedule's tick")
    same({tick["tick"].split("/")[0] for tick in ticks}, {"often"})
    same((ticks[0]["payload"], ticks[0]["in_group"]), ({"é": 1}, "acme"))
    task_ticks = ArchivedMessage.objects.filter(outcome="succeeded", result=-5)
    wait_until(task_ticks.exists, what="the stored task")
    same(next_runs(), notes()["next runs"])
