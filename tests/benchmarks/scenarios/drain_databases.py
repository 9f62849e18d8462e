"""Drain on MariaDB, MySQL and SQLite.

The method is that of the drain on PostgreSQL. SQLite is in WAL mode, with durable commits.
"""

from tests.benchmarks.bench import TITLES
from tests.benchmarks.contenders import OURS, TASKS_DB
from tests.benchmarks.results import Target
from tests.benchmarks.scenarios.drain import drain_rates


def run(bench):
    for database in ("mariadb", "mysql", "sqlite"):
        on = f"on {TITLES[database]}"
        yield (rates := drain_rates(bench, [OURS, TASKS_DB], database, f"Drain {on}"))
        yield Target(f"Times django-tasks-db {on}", rates.ratio(OURS, TASKS_DB), at_least=30)
