import random
from datetime import UTC, datetime, timedelta
from io import StringIO

import pyarrow.dataset
import time_machine
from django.core.management import call_command

from django_delayqueue.core import clock
from django_delayqueue.models import ArchivedMessage

# Half an hour off UTC, so that a day or an hour taken in the wrong zone shows.
ZONE = "Asia/Kolkata"
MIDNIGHT = clock.to_ms(datetime(2024, 3, 10, tzinfo=UTC))
HOUR = 3_600_000

_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
QUICK_START = {
    "spark.driver.extraJavaOptions": _JVM,
    "spark.executor.extraJavaOptions": _JVM,
    "spark.log.level": "OFF",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.shuffle.partitions": 2,
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}


def archive(count, *, seed=0, hours=(-2, 2), queues=("mail", "007"), **fields):
    """Store finished messages of every sort, around a UTC midnight."""
    choose = random.Random(seed)
    rows = []
    for number in range(count):
        outcome = choose.choices(ArchivedMessage.Outcome.values, [10, 8, 1, 1])[0]
        ran = outcome in ("succeeded", "failed")
        finished = MIDNIGHT + choose.randrange(hours[0] * HOUR, hours[1] * HOUR)
        started = finished - choose.randrange(500)
        values = {
            "pKind": f"{choose.choice(queues)}|json",
            "pKey": f"{seed}/{number}",
            "payload": b'{"n":%d}' % number,
            "outcome": outcome,
            "attemptCount": choose.choice([1, 1, 1, 2, 5]) if ran else 0,
            "scheduledAtInitially": started - choose.randrange(-50, 9000),
            "createdAt": started - choose.randrange(20_000),
            "startedAt": started if ran else None,
            "finishedAt": finished,
            "errorSummary": f"Error: {choose.choice('aaAAbcdéf')}" if outcome == "failed" else None,
            "campaign": [None, "spring", "Spring"][number % 3],
            "group": [None, f"shop/{number % 40}"][number % 7 > 0],
            "parentKind": [None, "flows|json"][number % 5 == 0],
        }
        rows.append(ArchivedMessage(**values | fields))
    ArchivedMessage.objects.bulk_create(rows, batch_size=500)


def in_files(folder):
    """The exported rows, read without Spark."""
    return pyarrow.dataset.dataset(folder, partitioning="hive").to_table().to_pylist()


def rows(names, payload="1", **more):
    return {"key": list(names), "payload": [payload] * len(names), **more}


def queued(queue):
    return "".join(sorted(queue.messages.values_list("pKey", flat=True)))


def handle_all(queue):
    queue.ack(messages := queue.poll_many(100))
    return "".join(sorted(message.key for message in messages))


def act_on_campaign(client, queue, action, query=""):
    """Run an admin action on all of the campaign `spring`, as the Campaigns page does."""
    form = {"action": action, "select_across": 1, "confirmed": 1, "index": 0}
    form |= {"_selected_action": queue.messages.first().pk, "seen": clock.now_ms()}
    url = f"/admin/django_delayqueue/delayedmessage/?campaign=spring{query}"
    assert client.post(url, form).status_code == 302


def after(**time):
    return time_machine.travel(datetime.now(UTC) + timedelta(**time))


def prune_after(**time):
    with after(**time):
        call_command("delayqueue", "prune", stdout=StringIO())
