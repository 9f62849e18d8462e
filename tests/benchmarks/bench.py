"""What a scenario is given: sizes, fresh databases, and turns for its contenders."""

import re
import sqlite3
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from itertools import count
from pathlib import Path

from tests.benchmarks.trial import Trial
from tests.support.databases import query, with_name
from tests.support.servers import SERVERS

TITLES = {"postgresql": "PostgreSQL", "mariadb": "MariaDB", "mysql": "MySQL", "sqlite": "SQLite"}


class Bench(ExitStack):
    def __init__(self, scale=1, rounds=None, only="", databases=tuple(TITLES), alone=False):
        super().__init__()
        self.only, self.wants = only, re.compile(only).search
        self.databases = databases
        self.alone = alone
        self.scale = scale
        self.rounds = rounds
        self.versions = {"Django": version("Django")}
        self._servers = {}
        self._numbers = count()

    def size(self, full, least=20):
        return max(round(full * self.scale), least)

    def server(self, database):
        """The scenario's server of this kind: durable, and with its makers' settings."""
        if database not in self._servers:
            server = self._servers[database] = self.enter_context(SERVERS[database]())
            sql = "SHOW server_version" if database == "postgresql" else "SELECT VERSION()"
            [(text,)] = query(server.url, sql)
            self.versions[TITLES[database]] = text.replace("-", " ").split()[0]
        return self._servers[database]

    @contextmanager
    def trial(self, contender, database="postgresql"):
        """The contender's project, migrated, on a database that nobody has used."""
        self.versions |= {package: version(package) for package in contender.packages}
        with (
            tempfile.TemporaryDirectory(prefix="delayqueue-benchmark-") as folder,
            self._database(database, folder) as url,
            Trial(folder, url, contender) as trial,
        ):
            yield trial.install()

    def interleave(self, measure, contenders, rounds=3):
        """Call `measure` on each contender in turn, so that the machine's moods touch them all.

        Returns what it gave in every round, by the contender's name (its `str`).
        """
        samples = {str(contender): [] for contender in contenders}
        for number in range(self.rounds or rounds):
            for contender in reversed(contenders) if number % 2 else contenders:
                samples[str(contender)].append(sample := measure(contender))
                print(f"  round {number + 1}, {contender}: {sample}", file=sys.stderr)
        return samples

    @contextmanager
    def _database(self, database, folder):
        if database == "sqlite":
            self.versions["SQLite"] = sqlite3.sqlite_version
            yield f"sqlite:///{Path(folder, 'db.sqlite3')}"
            return
        url, name = self.server(database).url, f"trial{next(self._numbers)}"
        query(url, f"CREATE DATABASE {name}")
        yield with_name(url, name)
        # Or its vacuum and its dirty pages would slow the next trial.
        query(url, f"DROP DATABASE {name}" + (" WITH (FORCE)" if database == "postgresql" else ""))
