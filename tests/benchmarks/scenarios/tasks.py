"""The same @task function on three backends of django.tasks.

The method is that of the main drain, on PostgreSQL. Only the TASKS setting and the worker's command
differ. All three keep each task's result. Logging is Django's default, and the project connects no
receiver to the framework's signals. The backlog is 20,000 tasks, or 400 for the peers.
"""

from dataclasses import replace

from tests.benchmarks.contenders import DJ_QUEUE, FAST_DJ_QUEUE, OURS, TASKS_DB, task_backend
from tests.benchmarks.results import Target
from tests.benchmarks.scenarios.drain import drain_rates

OUR_BACKEND = replace(
    OURS,
    producer="django_tasks",
    backlog=20_000,
    queues="",
    settings=task_backend("django_delayqueue.task_backend.DelayQueueBackend"),
)
PEERS = [TASKS_DB, DJ_QUEUE, FAST_DJ_QUEUE]


def run(bench):
    yield (rates := drain_rates(bench, [OUR_BACKEND, *PEERS], title="Drain of tasks"))
    for peer in PEERS:
        yield Target(f"Times {peer}", rates.ratio(OUR_BACKEND, peer), at_least=20)
