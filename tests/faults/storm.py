"""A fault run: producers and three workers, and a seeded series of faults while they are busy."""

import random
import signal
import time
from collections import Counter
from contextlib import ExitStack

from django_delayqueue.core.clock import BLOCKED
from tests.benchmarks.handled import Handled
from tests.faults import connections
from tests.faults.group_plan import JOURNAL_FILE, PRODUCERS
from tests.faults.plan import ALLOWANCE_FILE, LEASE, THREADS, WORKERS
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

QUEUES = "import tests.faults.workload"
PATIENCE = 180
WORKER_BUGS = ("Unexpected error", "Could not store the end", "Exception in thread")
# One statement, so one snapshot. It also finds a group that a later offer would have set going.
STRANDED = f"""
SELECT m."group" FROM delayed_queue m WHERE m."group" IS NOT NULL
AND NOT EXISTS (SELECT 1 FROM delayed_queue_group_permit p WHERE p."group" = m."group")
GROUP BY m."group" HAVING MIN(m."scheduledAt") = {BLOCKED}
"""
STRANDED_PARENTS = f"""
SELECT m."pKey" FROM delayed_queue m JOIN delayed_queue_gather g ON g.workflow = m.workflow
WHERE m."scheduledAt" = {BLOCKED} AND SUBSTR(m."waitsFor", 8) = g.id AND g.pending = 0
"""


class Storm:
    """The seed fixes the faults, their order and their victims. The scheduler does the rest."""

    producer_source = "from tests.faults.workload import run_producers; run_producers(workflows={})"

    def __init__(self, project, seed, server=None, *, workflows=False):
        self.project = project
        self.workflows = workflows
        self.server = server
        self.random = random.Random(seed)
        self.handled = Handled(project.folder)
        self.inflicted = Counter()
        self.longest_recovery = 0
        self.workers = []
        self.proxies = []

    def run(self, messages, faults):
        """Each fault has its share of the messages, and strikes while that is being handled."""
        with ExitStack() as stack:
            if self.server:
                self.proxies = [stack.enter_context(Proxy(self.server.url)) for _ in range(WORKERS)]
            self._run(messages, faults)

    def _run(self, messages, faults):
        self.handled.clear()
        self.project.add_file(JOURNAL_FILE, "")
        self._allow(0)
        self.producer = self.project.start_script(self.producer_source.format(self.workflows))
        self.workers = [self._start_worker(number) for number in range(WORKERS)]
        for worker in self.workers:
            worker.wait_until_started()
        share = messages / len(faults)
        for done, fault in enumerate(self.random.sample(faults, len(faults))):
            goal = max(done * share, len(self.handled)) + self.random.uniform(0.1, 0.5) * share
            self._allow(round((done + 1) * share))
            self._wait(lambda goal=goal: len(self.handled) >= goal, "the workers to get going")
            getattr(self, fault)()
            self.inflicted[fault] += 1
            self._expect_progress(fault)
        self._wait(lambda: self._has_offered(messages), "the last offer", pause=0.2)
        self.producer.kill_all()
        self.producer = None
        self._wait(self._are_done, "the queues to empty", pause=0.2)
        assert [worker.stop() for worker in self.workers] == [0] * WORKERS
        for process in self.project.processes:
            assert not [bug for bug in WORKER_BUGS if bug in process.log], process

    # The faults

    def kill(self):
        victim = self.random.randrange(WORKERS)
        self.workers[victim].kill_all()
        self.workers[victim] = self._start_worker(victim).wait_until_started()

    def vanish(self):
        """The server is never told, and so keeps the victim's sessions open."""
        victim = self.random.randrange(WORKERS)
        self.proxies[victim].silence()
        self.workers[victim].kill_all()
        self.workers[victim] = self._start_worker(victim).wait_until_started()

    def silence(self):
        """For every worker, so that none can make up for another that stays stuck."""
        for proxy in self.proxies:
            proxy.silence()

    def read_only(self):
        with connections.new_sessions_read_only(self.project.url):
            time.sleep(LEASE * self.random.uniform(1.2, 2.5))

    def lock(self):
        with connections.table_locked(self.project.url, readable=self.random.random() < 0.5):
            time.sleep(LEASE * self.random.uniform(1.2, 2.5))

    def freeze(self):
        victim = self.random.choice(self.workers)
        victim.signal(signal.SIGSTOP)
        time.sleep(LEASE * self.random.uniform(1.2, 2.5))
        victim.signal(signal.SIGCONT)

    def cut(self):
        for _ in range(3):  # the later ones land on the retries
            connections.cut(self.project.url, connections.open_connections(self.project.url))
            self.inflicted["rounds of cuts"] += 1
            time.sleep(self.random.uniform(0, 0.2))

    def crash(self):
        self.server.crash()
        self.server.start()

    def most_lost(self):
        """An at-most-once message may be lost only by a thread that a fault has struck."""
        count = self.inflicted
        everywhere = (
            count["rounds of cuts"] + count["crash"] + count["silence"] + count["read_only"]
        )
        return THREADS * (count["kill"] + count["vanish"] + WORKERS * everywhere)

    def _expect_progress(self, fault):
        """Every message that is in a queue as a fault ends has to finish, with no help from us."""
        began = time.monotonic()
        [(last,)] = self.project.query("SELECT COALESCE(MAX(id), 0) FROM delayed_queue")
        self._wait(lambda: self._are_done(f"id <= {last}"), f"work after {fault}", pause=0.2)
        self.longest_recovery = max(self.longest_recovery, round(time.monotonic() - began, 1))

    def _start_worker(self, number):
        env = {"DATABASE_URL": self.proxies[number].url} if self.proxies else {}
        return self.project.worker("--threads", THREADS, env=env)

    def _allow(self, count):
        self.project.add_file("allowance.new", str(count)).replace(
            self.project.folder / ALLOWANCE_FILE
        )

    def _has_offered(self, messages):
        records = self.project.records
        if self.workflows and not records(workflows_for=messages):
            return False
        return records(offered=messages) and len(records(used=messages)) == PRODUCERS

    def _are_done(self, which="1 = 1"):
        quote = "`" if self.project.url.startswith("mysql") else '"'
        stranded = self.project.query(STRANDED.replace('"', quote))
        assert not stranded, f"Stranded, with every message blocked and no permit: {stranded}"
        parents = self.project.query(STRANDED_PARENTS.replace('"', quote))
        assert not parents, f"Stranded, though all their children have ended: {parents}"
        return not self.project.query(f"SELECT 1 FROM delayed_queue WHERE {which} LIMIT 1")

    def _wait(self, condition, what, pause=0.01):
        def met():
            for process in filter(None, [self.producer, *self.workers]):
                assert process.running, f"{process} ended by itself."
            return condition()

        wait_until(met, PATIENCE, what, longest_pause=pause)
