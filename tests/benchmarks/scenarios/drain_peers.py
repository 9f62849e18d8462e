"""Drain on PostgreSQL, beside more of Django's queues.

The method is that of the main drain. The peers' backlogs are 400 to 1,000 messages.
"""

from tests.benchmarks.contenders import FAST_DJ_QUEUE, FAST_DJANGO_Q, FAST_PROCRASTINATE, OURS
from tests.benchmarks.scenarios.drain import drain_rates


def run(bench):
    yield drain_rates(bench, [OURS, FAST_DJANGO_Q, FAST_PROCRASTINATE, FAST_DJ_QUEUE])
