"""The fault run with three of Celery's workers. FAULT_RUN=long makes it long."""

import os
import signal
from collections import Counter

import pytest

from tests.faults.celery_workload import is_early
from tests.faults.plan import LEASE, SEED
from tests.faults.storm import Storm

QUEUES = f"from django_delayqueue import Queue; Queue('celery', lease={LEASE}, max_lapses=20)"
POOLS = ("--max-tasks-per-child=100", "--pool=threads", "--pool=solo")
FAULTS = ["kill", "kill_a_child", "freeze", "cut", "crash", "silence", "read_only"]


class CeleryStorm(Storm):
    producer_source = "from tests.faults.celery_workload import produce; produce()"

    def kill_a_child(self):
        os.kill(self.random.choice(self.workers[0].descendants()), signal.SIGKILL)

    def _start_worker(self, number):
        app = "-m", "celery", "--app", "tests.faults.celery_workload"
        flags = "--concurrency=2", "--without-mingle", "--loglevel=INFO", POOLS[number]
        env = {"DATABASE_URL": self.proxies[number].url}
        return self.project.start(*app, "worker", *flags, env=env)

    def _has_offered(self, messages):
        return self.project.records(offered=messages)


@pytest.mark.once
@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_no_task_is_lost(database, server, make_project):
    rounds = {"short": 1, "long": 8}[os.environ.get("FAULT_RUN", "short")]
    storm, count = CeleryStorm(make_project(server.url), SEED, server), 700 * rounds
    storm.project.write(QUEUES).migrate()

    storm.run(count, FAULTS * rounds)

    runs = Counter(int(line.split()[0]) for line in storm.handled.path.read_text().splitlines())
    dead = storm.project.script("""
        from django_delayqueue.models import ArchivedMessage

        for letter in ArchivedMessage.objects.all():
            print(letter.decoded_payload["headers"]["argsrepr"].strip("(,)"))
    """)
    dead = set(map(int, dead.stdout.split()))
    repeated = [number for number in runs if is_early(number) and runs[number] > 1]
    print(f"{database}, seed {SEED}: {dict(storm.inflicted)}")
    print(f"{count} tasks, {len(dead)} dead letters, of which {len(dead - runs.keys())} never ran")
    assert not repeated
    assert runs.keys() | dead == set(range(count))
    assert all(map(is_early, dead))
