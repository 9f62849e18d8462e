"""The admin with a million live and a million finished messages, on PostgreSQL and MariaDB.

Each page is requested through Django's test client, with 1,000 rows in each table and with
1,000,000. The rows are spread over four queues and three priorities. Of the live ones, 10% are due,
5% held, 200 running or retrying, and the rest due within two days; 10% of the finished ones are
dead letters. Each queue has an hour's and a day's live metrics, the same at both sizes.
A figure is the median of five requests. The tables show the main pages and the slowest, and the
target covers every page. Then all the live messages of one queue are put on hold by one action,
in a process whose peak memory is read before and after.
"""

import resource
import statistics
import sys
import time

from tests import settings
from tests.benchmarks.bench import TITLES
from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target, pick

EXTRAS = ["mysql"]
SITE = OURS.but(
    "admin",
    settings={
        name: getattr(settings, name) for name in ("INSTALLED_APPS", "MIDDLEWARE", "ROOT_URLCONF")
    },
)
APP = "/admin/django_delayqueue/"
STATES = ("due", "scheduled", "running", "retrying", "held")
PAGES = {
    "overview": "queuestate/",
    "overview of the last day": "queuestate/?span=day",
    "a queue's page": "queuestate/?queue=q1",
    "groups": "queuestate/groups/",
    "messages": "delayedmessage/",
    "messages of one queue": "delayedmessage/?queue=q1",
    **{f"{state} messages": f"delayedmessage/?state={state}" for state in STATES},
    "messages of one worker": "delayedmessage/?state=running&lease_holder=w1",
    "messages that fall due in one hour": "delayedmessage/?falling_due={hour}",
    "search for a key": "delayedmessage/?q=order/0000777",
    "finished messages": "archivedmessage/",
    "dead letters": "archivedmessage/?outcome=failed",
    "dead letters by error": "archivedmessage/errors/",
    "schedules": "schedulestate/",
    "workers": "workerrecord/",
}
SHOWN = ("overview", "messages", "search for a key", "dead letters by error")

NUMBERS = {
    "postgresql": "generate_series(1::bigint, {count}) AS numbers (n)",
    "mariadb": "(SELECT CAST(seq AS SIGNED) AS n FROM seq_1_to_{count}) AS numbers",
}
CONTENT = """
    CONCAT('order/', LPAD(CONCAT(n), 7, '0')), CONCAT('q', n % 4, '|json'), '[1]',
    n % 3 - 1, {now}, {now} - 86400000
"""
COLUMNS = '"pKey", "pKind", payload, priority, "scheduledAtInitially", "createdAt"'
FILL = [
    f"""INSERT INTO delayed_queue ({COLUMNS}, "scheduledAt", "lockUuid", "lockOwner",
        "failureCount")
    SELECT {CONTENT},
        CASE WHEN n <= 200 THEN {{now}} + 7200000 + n
            WHEN n % 100 < 10 THEN {{now}} - n
            WHEN n % 100 >= 15 THEN {{now}} + 7300000 + n * 104729 % 165000000 END,
        CASE WHEN n <= 100 THEN 'lock' END,
        CASE WHEN n <= 100 THEN 'w1' END,
        CASE WHEN n <= 200 THEN 1 ELSE 0 END
    FROM {{numbers}}""",
    f"""INSERT INTO delayed_queue_archive ({COLUMNS}, "finishedAt", outcome, "errorSummary")
    SELECT {CONTENT}, {{now}} - 86400000 + n,
        CASE WHEN n % 100 < 10 THEN 'failed' ELSE 'succeeded' END,
        CASE WHEN n % 100 < 10 THEN CONCAT('Error ', n % 7) END
    FROM {{numbers}}""",
]
SETTLE = {
    "postgresql": "VACUUM ANALYZE",
    "mariadb": "ANALYZE TABLE delayed_queue, delayed_queue_archive",
}


def fill(trial, database, count):
    numbers = NUMBERS[database].format(count=count)
    for template in FILL:
        sql = template.format(numbers=numbers, now=int(time.time() * 1000))
        trial.query(sql if database == "postgresql" else sql.replace('"', "`"))
    trial.query(SETTLE[database])


def record_metrics():
    """An hour of minutes and a day of hours for each queue, as its workers would have left."""
    from django_delayqueue.core.activity import Activity, Histogram
    from django_delayqueue.models.metrics import HOUR, MINUTE, QueueMetric

    durations = Histogram.of([0.1, 2])
    activity = Activity(succeeded=90, retried=9, lateness=durations, run_time=durations)
    rows = [
        QueueMetric(period=period, startsAt=start, queue=f"q{number}", backlog=25)
        for period, count in [(MINUTE, 60), (HOUR, 24)]
        for ago in range(count)
        for start in [(int(time.time()) // period - ago) * period * 1000]
        for number in range(4)
    ]
    for row in rows:
        row.add(activity)
    QueueMetric.objects.bulk_create(rows)


def operator():
    from django.contrib.auth.models import User
    from django.test import Client

    user, _ = User.objects.get_or_create(username="operator", is_staff=True, is_superuser=True)
    client = Client(headers={"host": "localhost"})
    client.force_login(user)
    return client


def open_pages():
    from django_delayqueue.models import DelayedMessage

    client = operator()
    # The hour of the retrying messages, which fills a page at both sizes.
    retrying = DelayedMessage.objects.get(pKind="q2|json", pKey="order/0000150")
    hour = time.strftime("%Y-%m-%dT%H:00Z", time.gmtime(retrying.scheduledAt.timestamp()))

    def milliseconds(path):
        start = time.perf_counter()
        if (status := client.get(APP + path.format(hour=hour)).status_code) != 200:
            raise AssertionError(f"{path} answered {status}.")
        return 1000 * (time.perf_counter() - start)

    return {
        name: round(statistics.median(milliseconds(path) for _ in range(5)), 1)
        for name, path in PAGES.items()
    }


def hold_a_queue():
    """How many megabytes the process's peak memory grows by."""
    from django_delayqueue.models import DelayedMessage

    client, url = operator(), f"{APP}delayedmessage/?queue=q1"
    client.get(url)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    form = {"action": "hold", "select_across": 1, "_selected_action": 0, "force": 1, "confirmed": 1}
    client.post(url, form)
    after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if DelayedMessage.objects.in_queue("q1").filter(scheduledAt__isnull=False).exists():
        raise AssertionError("The action left some messages out.")
    return (after - before) / (2**20 if sys.platform == "darwin" else 2**10)


def compare(bench, database):
    title, sizes = TITLES[database], {"small": 1000, "large": bench.size(1_000_000, least=1000)}
    with bench.trial(SITE, database) as small, bench.trial(SITE, database) as large:
        trials = {"small": small, "large": large}
        for name, trial in trials.items():
            fill(trial, database, sizes[name])
            trial.call(record_metrics)
        samples = bench.interleave(lambda name: trials[name].call(open_pages), [*trials])
        growth = large.call(hold_a_queue)
    times = {page: pick(samples, page) for page in PAGES}
    slowest = max(PAGES, key=lambda page: statistics.median(times[page]["large"]))
    shown = {page: times[page]["large"] for page in (*SHOWN, slowest)}
    yield Figures(f"{title}, {sizes['large']:,} rows", "ms", shown)
    ratios = [Figures(page, "ms", times[page]).ratio("large", "small") for page in PAGES]
    yield Target(f"{title}: the most that a page slows, as a factor", max(ratios), at_most=3)
    yield Target(f"{title}: MB of memory that the action adds", growth, at_most=10)


def run(bench):
    for database in NUMBERS:
        yield from compare(bench, database)
