"""100,000 stored schedules, on PostgreSQL.

Daily cron expressions in four zones, on one queue. First, the processor time and the statements of
a worker over 15 seconds in which none is due, and the median time to save an edit. Then 10,000 more
fall due in the same second, one of them having been edited in the second before. That is timed from
then until the last one's tick has been committed, while the same worker handles them.
"""

import time
from datetime import UTC, datetime, timedelta
from statistics import median
from zoneinfo import ZoneInfo

from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target, pick
from tests.benchmarks.scenarios.idle import watch_idle_worker

ZONES = ["UTC", "Europe/Berlin", "America/New_York", "Asia/Kolkata"]
EDITS = 200


def daily_at(moment, number):
    zone = ZONES[number % len(ZONES)]
    return {"cron": f"{moment.astimezone(ZoneInfo(zone)):%S %M %H} * * *", "tz": zone}


def store(prefix, moments):
    from django_delayqueue.models import StoredSchedule

    StoredSchedule.objects.bulk_create(
        StoredSchedule(queue="jobs", name=f"{prefix}/{n}", payload={"number": n}, **daily_at(at, n))
        for n, at in enumerate(moments)
    )


def fill(count):
    """They are spread over the minutes from 3 to 23 hours ahead."""
    first = datetime.now(UTC) + timedelta(hours=3)
    store("later", [first + timedelta(minutes=number % 1200) for number in range(count)])


def edit(count):
    from django_delayqueue.models import StoredSchedule

    times = []
    for number, schedule in enumerate(StoredSchedule.objects.order_by("?")[:count]):
        vars(schedule).update(daily_at(datetime.now(UTC) + timedelta(hours=5), number))
        started = time.perf_counter()
        schedule.save()
        times.append(time.perf_counter() - started)
    return 1000 * median(times)


def crowd(count):
    from django_delayqueue.models import StoredSchedule

    due = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=5 + count // 400)
    store("crowd", [due] * count)
    time.sleep(due.timestamp() - time.time() - 0.5)  # raises if storing them took too long
    StoredSchedule.objects.filter(name="crowd/0").update(priority=1)
    while StoredSchedule.objects.filter(queue="jobs", look_at__lte=due).exists():
        time.sleep(0.02)
    return time.time() - due.timestamp()


def run(bench):
    count, sharing = bench.size(100_000), bench.size(10_000)
    contender = OURS.but(f"{count:,} stored schedules")

    def measure(contender):
        with bench.trial(contender) as trial:
            trial.call(fill, count)
            trial.query("ANALYZE")
            sample = watch_idle_worker(bench, trial)
            trial.query("ALTER ROLE CURRENT_USER RESET log_statement")
            sample["edit"] = trial.call(edit, EDITS)
            worker = trial.start_idle_worker()
            sample["crowd"] = trial.call(crowd, sharing)
            trial.wait_until_done(worker, sharing)
        return sample

    samples = bench.interleave(measure, [contender])
    yield (idling := Figures("Idle worker", "% of a core", pick(samples, "percent")))
    yield (statements := Figures("Statements", "a second", pick(samples, "statements")))
    yield Figures("Saving an edit", "ms", pick(samples, "edit"))
    yield (offering := Figures(f"Offering {sharing:,} at once", "seconds", pick(samples, "crowd")))
    yield Target("Percent of a core", idling[contender], at_most=1)
    yield Target("Statements a second", statements[contender], at_most=2)
    yield Target("Seconds to offer them", offering[contender], at_most=5)
