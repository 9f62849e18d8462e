"""A worker with little to do."""

import time
from statistics import median

import psutil

from tests.benchmarks.cliffs.drains import DRAINS

SECONDS, A_SECOND = 2, 100
UNITS = {
    "An idle worker": "processor's ms a second",
    f"A trickle of {A_SECOND} a second": "processor's ms a second",
    "From offer to handler in that trickle, p50": "ms",
}


def measure(trial):
    DRAINS["Plain"].declare(trial)
    worker = trial.start_idle_worker()
    idle, busy, offered = trial.call(rest_and_offer, worker.pid)
    handled, _ = trial.wait_until_done(worker, len(offered))
    worker.kill_all()
    late = median(1000 * (end - start) for start, end in zip(offered, handled, strict=True))
    return dict(zip(UNITS, (idle, busy, late), strict=True))


def rest_and_offer(pid):
    """Return the worker's load without offers and with them, and the time of each."""
    from django_delayqueue import Queue

    def used():
        return sum(psutil.Process(pid).cpu_times()[:2])

    def load_during(count):
        start, before = time.monotonic(), used()
        for number in range(count):
            time.sleep(max(0, start + number / A_SECOND - time.monotonic()))
            offered.append(time.time())
            jobs.offer({"number": number})
        time.sleep(max(0, start + SECONDS - time.monotonic()))
        return 1000 * (used() - before) / (time.monotonic() - start)

    jobs, offered = Queue("jobs"), []
    return load_during(0), load_during(SECONDS * A_SECOND), offered
