"""The live metrics that workers would have stored during a made-up day, for the admin's charts.

Only a demo needs this: in a real project, the workers write these rows.
"""

from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django_delayqueue.core import registry
from django_delayqueue.core.activity import Activity, Histogram
from django_delayqueue.models import WorkerRecord
from django_delayqueue.models.metrics import HOUR, MINUTE, QueueMetric


class Attempt(NamedTuple):
    queue: str
    outcome: str
    due_at: datetime
    started_at: datetime
    took: timedelta


def are_stored_since(time):
    return QueueMetric.objects.filter(startsAt__gte=time).exists()


def store(attempts):
    sign_off(datetime.now(UTC) - timedelta(days=1))
    by_queue = defaultdict(list)
    for attempt in attempts:
        by_queue[attempt.queue].append(attempt)
    for queue, of_queue in by_queue.items():
        minutes, hours = list(rows(queue, of_queue, MINUTE)), list(rows(queue, of_queue, HOUR))
        for hour in hours:
            ends_at = hour.startsAt + timedelta(hours=1)
            within = [each.peak for each in minutes if hour.startsAt <= each.startsAt < ends_at]
            hour.peak = max(within)
        QueueMetric.objects.bulk_create([*minutes, *hours])


def sign_off(since):
    """Leave the record of the day's worker, or the charts would show its idle times as gaps."""
    kinds = [queue.kind for queue in registry.served() if queue.handlers]
    times = {"startedAt": since, "samplingSince": since, "heartbeatAt": datetime.now(UTC)}
    WorkerRecord.objects.update_or_create(
        name="made-up", defaults={"pid": 1, "kinds": kinds, "phase": "stopped", **times}
    )


def rows(queue, attempts, period):
    def number(time):
        return int(time.timestamp() // period)

    fell_due, ran = Counter(number(each.due_at) for each in attempts), defaultdict(list)
    for attempt in attempts:
        ran[number(attempt.started_at)].append(attempt)
    backlog = 0
    for step in range(min(fell_due), max(ran) + 1):
        growth = fell_due[step] - len(ran[step])
        backlog += growth
        if backlog or ran[step]:
            starts_at = datetime.fromtimestamp(step * period, UTC)
            row = QueueMetric(queue=queue, period=period, startsAt=starts_at)
            row.backlog = row.peak = backlog
            row.add(activity(ran[step], growth))
            yield row


def activity(attempts, growth):
    return Activity(
        **Counter(each.outcome for each in attempts),
        growth=growth,
        lateness=Histogram.of((each.started_at - each.due_at).total_seconds() for each in attempts),
        run_time=Histogram.of(each.took.total_seconds() for each in attempts),
    )
