"""One contender's project on one database, and the steps that scenarios share."""

import json
import time
from contextlib import closing

from tests.benchmarks import producers
from tests.benchmarks.handled import Handled
from tests.support.databases import connect
from tests.support.project import Project
from tests.support.release import unpack_release

# What Django's documentation advises for SQLite with more than one process. Commits stay durable.
SQLITE = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode = WAL"}
CALL = """
import json, sys
from django.utils.module_loading import import_string
record(call=sys.argv[1], result=import_string(sys.argv[2])(*json.loads(sys.argv[3])))
"""
PATIENCE = 900


def empty_tables(execute, vendor):
    """Those of our tables that a drain fills."""
    suffixes = ["", "_archive", "_step", "_permit", "_group_permit", "_worker"]
    for table in [f"delayed_queue{suffix}" for suffix in suffixes]:
        execute(f"{'DELETE FROM' if vendor == 'sqlite' else 'TRUNCATE'} {table}")


class Trial(Project):
    def __init__(self, folder, url, contender):
        super().__init__(folder, url)
        self.contender = contender
        self.env["SPARK_LOCAL_IP"] = "127.0.0.1"
        self.handled = Handled(folder)
        self.handled.clear()

    def install(self):
        if self.contender.is_release:
            unpack_release(self.folder, "0.2.0")  # which comes first on the project's path
        self._declare(self.contender.queues, {})
        self.run(*self.contender.install)
        return self

    def redeclare(self, queues, settings):
        """Start afresh with other queues, which is quicker than a new trial."""
        with closing(connect(self.url)) as connection:
            empty_tables(connection.cursor().execute, self.url.partition(":")[0])
        self.handled.clear()
        self._declare(queues, settings)

    def _declare(self, queues, more_settings):
        contender = self.contender
        options = {"OPTIONS": SQLITE} if self.url.startswith("sqlite") else {}
        settings = {
            "INSTALLED_APPS": [*contender.apps, "tests.benchmarks", "app"],
            "MIDDLEWARE": [],
            "ROOT_URLCONF": None,
            "PRODUCER": f"{producers.__name__}.{contender.producer}",
            "GROUPS": contender.groups,
            "DELAYQUEUE": {},  # The test suite's settings turn the sweep off.
        }
        database = options | contender.database
        self.write(queues, database=database, **settings | contender.settings | more_settings)

    def start_call(self, function, *arguments):
        """Start a module-level function in a process of the project. Returns a way to its result.

        The arguments and the result travel as JSON.
        """
        call = str(len(self.processes))
        path = f"{function.__module__}.{function.__name__}"
        process = self.start_script(CALL, call, path, json.dumps(arguments))

        def result():
            if process.wait(None):
                raise ChildProcessError(f"{path} failed:\n{process.log}")
            return self.records(call=call)[0]["result"]

        return result

    def call(self, function, *arguments):
        return self.start_call(function, *arguments)()

    def start_worker(self):
        return self.start(*self.contender.worker)

    def start_idle_worker(self):
        """Start a worker, and see it handle one message, which is then forgotten."""
        worker = self.start_worker()
        self.call(producers.fill, 1)
        self.wait_until_done(worker, 1)
        self.handled.clear()
        return worker

    def unfinished(self):
        [(count,)] = self.query(f"SELECT count(*) FROM {self.contender.unfinished}")
        return count

    def expect_unfinished(self, count):
        if (found := self.unfinished()) != count:
            raise AssertionError(f"{self.contender} stored {found} of {count} messages.")

    def wait_until_done(self, worker, count):
        """Wait until `count` messages are handled and the database knows. Returns their times."""
        # Asking the database sooner would take its time from the worker.
        for done in (lambda: len(self.handled) >= count, lambda: not self.unfinished()):
            worker.wait_for(done, PATIENCE, f"{count} messages to be done", longest_pause=0.005)
        done_at = time.time()
        return self.handled.times(count), done_at

    def drain(self, count):
        """Messages a second, from the first handler's start until the last ack is committed."""
        self.handled.clear()
        self.call(producers.fill, count)
        if self.url.startswith("postgres"):
            self.query("ANALYZE")  # As autovacuum would have, in a database that is in use.
        worker = self.start_worker()
        times, done_at = self.wait_until_done(worker, count)
        worker.kill_all()
        if self.contender.groups:
            self.handled.expect_order(self.contender.groups)
        return round(count / (done_at - min(times)))
