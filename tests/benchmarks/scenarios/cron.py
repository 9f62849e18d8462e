"""1,000 schedules, on PostgreSQL.

Cron expressions in Europe/Berlin, each with a time of day of its own and a payload function, on one
queue. First, the time that one process takes to install them all in an empty table. Then the
processor time of a worker that keeps them, over 60 seconds in which none is due.
"""

import time

from tests.benchmarks.contenders import OURS, jobs_queue
from tests.benchmarks.results import Figures, Target, pick
from tests.benchmarks.scenarios.idle import SETTLING, processor_seconds

SCHEDULES = """
for number in range({count}):
    hour, minute = divmod(({first_minute} + number) % 1440, 60)
    expression = f"{{minute}} {{hour}} * * *"
    jobs.cron(f"report-{{number}}", expression, tz="Europe/Berlin", payload=lambda at: at.day)
"""
TICKS_EACH = 5


def install():
    from django_delayqueue import cron

    started = time.perf_counter()
    cron.refresh()
    return time.perf_counter() - started


def run(bench):
    count, seconds = bench.size(1000), bench.size(60, least=2)
    # Berlin is an hour or two ahead of UTC, so the first is due an hour or two from now.
    first_minute = int(time.time() // 60 + 180) % 1440
    schedules = SCHEDULES.format(count=count, first_minute=first_minute)
    contender = OURS.but(f"{count:,} schedules", queues=jobs_queue() + schedules)

    def measure(contender):
        with bench.trial(contender) as trial:
            took = trial.call(install)
            trial.expect_unfinished(count * TICKS_EACH)
            worker = trial.start_worker().wait_until_started()
            time.sleep(SETTLING)
            before = processor_seconds(worker)
            time.sleep(seconds)
            percent = 100 * (processor_seconds(worker) - before) / seconds
            assert worker.running, worker.log
            trial.expect_unfinished(count * TICKS_EACH)
        return {"install": took, "idle": percent}

    samples = bench.interleave(measure, [contender])
    yield (installing := Figures("Installing", "seconds", pick(samples, "install")))
    yield (idling := Figures("Idle worker", "% of a core", pick(samples, "idle")))
    yield Target("Seconds to install", installing[contender], at_most=5)
    yield Target("Percent of a core", idling[contender], at_most=2)
