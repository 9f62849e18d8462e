"""Drain of ordered groups, on MariaDB, MySQL and SQLite.

The method is that of the ordered groups on PostgreSQL, with 15,000 messages in either drain. DBOS
is measured on PostgreSQL only.
"""

from dataclasses import replace

from tests.benchmarks.bench import TITLES
from tests.benchmarks.contenders import ORDERED, OURS
from tests.benchmarks.results import Target
from tests.benchmarks.scenarios.drain import drain_rates

BOTH = [replace(contender, backlog=15_000) for contender in (ORDERED, OURS)]


def run(bench):
    for database in ("mariadb", "mysql", "sqlite"):
        on = f"on {TITLES[database]}"
        yield (rates := drain_rates(bench, BOTH, database, f"Drain {on}"))
        yield Target(f"Share of the plain drain {on}", rates.ratio(*BOTH), at_least=0.2)
