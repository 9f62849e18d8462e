"""A worker's memory, on PostgreSQL.

One worker at its defaults empties a backlog of 1,000,000 small messages. Its peak resident memory
is read after a tenth of them and at the end. Another empties 500 messages of 4 MiB each, which is
2 GiB in all. Memory is sampled every 5 ms.
"""

from tests.benchmarks import producers
from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target
from tests.benchmarks.trial import PATIENCE

LARGE_BYTES = 4 * 1024 * 1024


def offer_large(count):
    from django_delayqueue.models import DelayedMessage

    filling = "x" * (LARGE_BYTES - 100)
    for number in range(count):
        DelayedMessage.objects.offer("jobs", {"number": number, "filling": filling})


def peaks(bench, fill, count):
    """The most megabytes seen by the time that a tenth were handled, and that all were."""
    import psutil

    with bench.trial(OURS) as trial:
        trial.call(fill, count)
        worker = trial.start_worker()
        process, peak, found = psutil.Process(worker.pid), 0, []

        def reached(goal):
            nonlocal peak
            peak = max(peak, process.memory_info().rss / 1e6)
            return len(trial.handled) >= goal

        for goal in (count // 10, count):
            worker.wait_for(lambda goal=goal: reached(goal), PATIENCE, longest_pause=0.005)
            found.append(peak)
        trial.wait_until_done(worker, count)
        assert not worker.descendants(), "Only the worker's own process was measured."
    return found


def run(bench):
    small, large = bench.size(1_000_000), bench.size(500)
    early, late = peaks(bench, producers.fill, small)
    early_large, late_large = peaks(bench, offer_large, large)
    samples = {
        f"{small // 10:,} small messages": [early],
        f"{small:,} small messages": [late],
        f"{large // 10:,} of 4 MiB": [early_large],
        f"{large:,} of 4 MiB": [late_large],
    }
    yield Figures("Peak memory", "MB", samples)
    yield Target("MB with small messages", late, at_most=100)
    yield Target("Growth from a tenth to all of the small messages", late / early, at_most=1.1)
    yield Target(
        "Growth from a tenth to all of the large messages", late_large / early_large, at_most=1.5
    )
